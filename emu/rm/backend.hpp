// What carries out a device's work. The back end chooses QP numbers and keys, as an HCA does.
#pragma once

#include <memory>

#include "emu/base/address.hpp"
#include "emu/base/error.hpp"

namespace pvroce::rm {

class Qp;
struct QpSetup;
struct Region;

// Several clients' commands may call it at once.
class Backend {
public:
    virtual ~Backend() = default;

    virtual Result<std::unique_ptr<Qp>> create_qp(QpSetup setup) = 0;
    // Packets stop finding the QP. A grace period later it may be destroyed.
    virtual void withdraw_qp(Qp& qp) = 0;

    // Sets the region's key.
    virtual Result<> add_region(Region& region) = 0;
    // The fresh region takes the old one's key. A grace period later the old one may be destroyed.
    virtual void replace_region(const Region& old, Region& fresh) = 0;
    virtual void withdraw_region(Region& region) = 0;

    virtual Result<> attach(Qp& qp, const Gid& group) = 0;
    virtual Result<> detach(Qp& qp, const Gid& group) = 0;
};

}  // namespace pvroce::rm

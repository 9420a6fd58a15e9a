// What carries out a device's work. The back end chooses QP numbers and keys, as an HCA does.
#pragma once

#include <memory>

#include "emu/abi/pvrdma/device.hpp"
#include "emu/base/address.hpp"
#include "emu/base/fail.hpp"
#include "emu/mem/shared_ram.hpp"
#include "emu/rm/poller.hpp"

namespace pvroce::rm {

class Qp;
struct Cq;
struct Pd;
struct QpSetup;
struct Region;
struct Srq;

// Several clients' commands may call it at once.
class Backend {
public:
    virtual ~Backend() = default;

    virtual Result<std::unique_ptr<Qp>> create_qp(QpSetup setup) = 0;
    // Packets stop finding the QP. A grace period later it may be destroyed.
    virtual void withdraw_qp(Qp& qp) = 0;

    // Sets the region's key.
    virtual Result<> add_region(Region& region) = 0;
    virtual void withdraw_region(Region& region) = 0;

    // For a withdrawn QP or region that its own cores have let go of, while another core is stalled. A back end whose
    // objects any core can look up takes them, and the others leave them to be destroyed.
    virtual void outlast_stall(std::unique_ptr<Qp>& /*qp*/) {}
    virtual void outlast_stall(std::unique_ptr<Region>& /*region*/) {}

    // Only host programs can ask for these three. A fresh region takes the old one's key, and a grace period later
    // the old one may be destroyed.
    virtual Result<> replace_region(const Region& /*old*/, Region& /*fresh*/) { return lacks("re-registration"); }
    virtual Result<> attach(Qp& /*qp*/, const Gid& /*group*/) { return lacks("multicast"); }
    virtual Result<> detach(Qp& /*qp*/, const Gid& /*group*/) { return lacks("multicast"); }

    // The rest is for a back end that mirrors a guest's objects elsewhere, rather than use them in place.
    virtual Poller* poller() { return nullptr; }
    virtual void narrow(abi::Capabilities& /*capabilities*/) const {}
    // Before a driver activates the device.
    virtual Result<> admit(const mem::SharedRam& /*ram*/) { return {}; }
    // After RAM has been mapped or unmapped.
    virtual void follow_ram(Context& /*client*/) {}
    virtual Result<> add_gid(const Gid& /*gid*/) { return {}; }
    virtual void remove_gid(const Gid& /*gid*/) {}
    virtual Result<> add_pd(Pd& /*pd*/) { return {}; }
    virtual Result<> add_cq(Cq& /*cq*/) { return {}; }
    virtual Result<> add_srq(Srq& /*srq*/) { return {}; }
    virtual Result<> arm_srq(Srq& /*srq*/, u32 /*limit*/) { return {}; }
    // Returns once a message could land in any receive that has been posted.
    virtual void take_receives(Srq& /*srq*/) {}

private:
    static Failure lacks(std::string_view what) { return fail(Cause::unsupported, "this back end has no {}", what); }
};

}  // namespace pvroce::rm

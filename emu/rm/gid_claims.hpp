// Which device owns which GID, so that no VM can pose as another.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "emu/base/address.hpp"
#include "emu/base/error.hpp"

namespace pvroce::rm {

struct Device;

class GidClaims {
public:
    // Only `device` may claim GIDs in `prefixes`, and apart from link-local ones it may claim no others.
    void reserve(const Device& device, const std::vector<Prefix>& prefixes);
    void forget(const Device& device);

    // A device may claim one GID several times, and releases it as often.
    Result<> claim(const Device& device, const Gid& gid);
    void release(const Gid& gid);

    struct Owner {
        Mac mac;
        u32 mtu;
    };
    [[nodiscard]] std::optional<Owner> owner(const Gid& gid) const;

private:
    mutable std::mutex mutex_;
    std::multimap<Gid, const Device*> claims_;
    std::multimap<const Device*, Prefix> reserved_;
};

}  // namespace pvroce::rm

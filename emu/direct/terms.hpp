// What two QPs have to agree on before they may do without frames. Any other pair uses frames, and so fails as it would
// on a wire.
#pragma once

#include "emu/abi/pvrdma/verbs.hpp"
#include "emu/base/address.hpp"

namespace pvroce::direct {

// How one QP stands. A QP that a fault or a capture covers neither sends nor receives here.
struct Terms {
    bool sends = false;
    bool receives = false;
    abi::QpType type{};
    Qpn number{};
    Qpn peer{};
    Mac mac{};
    Mac peer_mac{};
    Gid gid{};
    Gid peer_gid{};
    u32 mtu = 0;
    // Its qp_access_flags.
    u32 access = 0;
    // The READs that it may have outstanding, and those that its peer may have.
    u32 reads_out = 0;
    u32 reads_in = 0;
    // The next PSN that it will send, and the one that it expects.
    Psn next_psn;
    Psn epsn;
};

// Whether frames from the one would be accepted by the other, and its answers by the first, PSNs aside.
inline bool agree(const Terms& sender, const Terms& receiver) {
    return sender.sends && receiver.receives && sender.type == receiver.type && sender.mtu == receiver.mtu &&
           sender.peer == receiver.number && receiver.peer == sender.number && sender.peer_mac == receiver.mac &&
           receiver.peer_mac == sender.mac && sender.peer_gid == receiver.gid && receiver.peer_gid == sender.gid;
}

// The receiver's access flags. READs and atomics are left out if there can be more than it has resources for.
inline u32 granted_access(const Terms& sender, const Terms& receiver) {
    return sender.reads_out <= receiver.reads_in
               ? receiver.access
               : receiver.access & ~(abi::access::remote_read | abi::access::remote_atomic);
}

}  // namespace pvroce::direct

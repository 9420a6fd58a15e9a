// Which `pvroce run` each CM MAD belongs to, so that the run's faults and captures can cover it. The QP cannot tell,
// because every program's MADs pass through the daemon's own QP 1.
#pragma once

#include <map>
#include <mutex>

#include "emu/abi/host/runs.hpp"
#include "emu/base/spin_lock.hpp"
#include "emu/wire/mad.hpp"
#include "emu/wire/packet.hpp"

namespace pvroce::cm {

// Poll cores take its lock only for a MAD, and only while a fault or a capture is in force.
class MadOwners {
public:
    static constexpr u64 listener(u64 service) { return u64{1} << 63 | service; }

    // `key` is a local communication id, or what listener() makes of a service id.
    void add(u64 key, const abi::Runs& runs) {
        const std::lock_guard lock{lock_};
        if (!runs.empty()) owners_[key] = runs;
    }

    void remove(u64 key) {
        const std::lock_guard lock{lock_};
        owners_.erase(key);
    }

    [[nodiscard]] abi::Runs find(u64 key) const {
        const std::lock_guard lock{lock_};
        const auto found = owners_.find(key);
        return found != owners_.end() ? found->second : abi::Runs{};
    }

    [[nodiscard]] abi::Runs of_frame(ConstBytes frame, bool outgoing) const {
        using wire::CmMessage;
        constexpr u32 headers = wire::opcodes[wire::opcode(wire::Service::ud, wire::Operation::send_only)].header_size;
        const ConstBytes transport = wire::peek_transport(frame);
        const auto mad = transport.size() >= headers + wire::Mad::size
                             ? wire::Mad::parse(transport.subspan(headers, wire::Mad::size))
                             : std::nullopt;
        if (!mad) return {};
        const CmMessage type = mad->message();
        const bool is_request = type == CmMessage::req || type == CmMessage::sidr_req;
        if (is_request && !outgoing) return find(listener(mad->get<u64>(wire::cm::req::service)));
        if (type == CmMessage::sidr_rep && outgoing) return find(listener(mad->get<u64>(wire::cm::sidr_rep::service)));
        return find(mad->get(outgoing || type == CmMessage::sidr_rep ? wire::cm::local_id : wire::cm::remote_id));
    }

private:
    mutable SpinLock lock_;
    std::map<u64, abi::Runs> owners_;
};

}  // namespace pvroce::cm

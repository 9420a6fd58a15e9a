// One core's use of one port: the frames that its turn has for that port, on their way to the port's queue.
#pragma once

#include "emu/roce/queue_pair.hpp"
#include "pmd/port/port.hpp"

namespace pvroce::pmd {

class PortLink {
public:
    PortLink(u32 core, u8 egress) : core_{core}, egress_{egress} {
        frames_.reserve(roce::TxBatch::capacity + Port::burst_size);
    }

    // The egress's bit, if QPs should hold back their requests.
    [[nodiscard]] u64 full_egress() const {
        return port != nullptr && port->is_full(core_) ? roce::egress::bit(egress_) : 0;
    }
    [[nodiscard]] bool has_backlog() const { return port != nullptr && port->has_backlog(core_); }
    [[nodiscard]] bool has_fresh_backlog() const { return port != nullptr && port->has_fresh_backlog(core_); }
    // Whether a QP's last frame went to this port, and may still be waiting there.
    [[nodiscard]] bool still_holds(const roce::egress::Last& last) const {
        return last.number == egress_ && port->still_holds(core_, last.position);
    }

    // Takes a reference to the buffer, unless its frame is too long. A frame that a fault has delayed has no sender.
    void send(rte_mbuf* buffer, const roce::Adapter& origin, roce::QueuePair* sender) {
        if (sender != nullptr)
            sender->last_egress = {egress_, port->next_position(core_) + static_cast<u32>(frames_.size())};
        if (port->fits(bytes_in(buffer))) {
            rte_mbuf_refcnt_update(buffer, 1);
            frames_.push_back(buffer);
        } else if (sender != nullptr) {
            sender->report({Cause::frame_too_long, {buffer->data_len, port->mtu}});
        } else {
            origin.device.counters.count(Cause::frame_too_long);
        }
    }

    // Hands the turn's frames to the port, and gives their number.
    std::size_t enqueue() {
        const std::size_t count = frames_.size();
        if (count != 0) port->enqueue(core_, frames_);
        frames_.clear();
        return count;
    }

    // Null if there is no such port.
    Port* port = nullptr;

private:
    const u32 core_;
    const u8 egress_;
    std::vector<rte_mbuf*> frames_;
};

}  // namespace pvroce::pmd

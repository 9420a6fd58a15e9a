// One core's share of the switch: it carries RoCE frames between its engine, the other cores and the uplink.
#pragma once

#include <rte_rcu_qsbr.h>

#include "emu/roce/engine.hpp"
#include "pmd/delay_line.hpp"
#include "pmd/instruments.hpp"
#include "pmd/mailbox.hpp"
#include "pmd/port.hpp"
#include "pmd/switch.hpp"

namespace pvroce::pmd {

// What the cores share.
struct Fabric {
    Pool pool;
    rte_rcu_qsbr* rcu = nullptr;
    Switch roce_switch;
    Instruments instruments;
    std::deque<Mailbox> mailboxes;
    std::unique_ptr<Port> port;
};

class Forwarder {
public:
    Forwarder(Fabric& fabric, u32 id, roce::Engine& engine);

    // Receives and transmits a burst, and returns whether any frame moved.
    bool turn();

    // Whether it waits for another core.
    [[nodiscard]] bool is_held_up() const { return has_outbound_ || buffers_missing_; }
    // Whether something can happen that will not wake the core.
    [[nodiscard]] bool must_poll() const;
    // Whether another thread has left it work.
    [[nodiscard]] bool has_mail() const;
    [[nodiscard]] Time deadline() const { return delayed_.deadline(); }
    [[nodiscard]] Time last_stream() const { return last_stream_; }

private:
    using Station = Switch::Station;

    bool receive_from_other_cores();
    bool receive_from_uplink();
    bool transmit();
    void route(rte_mbuf* buffer, const roce::Adapter* origin, roce::QueuePair* sender);
    void deliver(const Station& station, Qpn qpn, rte_mbuf* buffer);
    void send_out(rte_mbuf* buffer, const roce::Adapter& origin, roce::QueuePair* sender);
    void note_uplink_burst(std::size_t frames);
    bool hand_over();
    bool replace_buffers();

    // Faults and capture, in forwarder_instruments.cpp.
    bool inspect(Bytes frame, roce::QueuePair* sender);
    bool release_delayed();
    void record(ConstBytes frame, const roce::Adapter* origin, const abi::Runs& sender, u32 notes) const;
    void fail_on_purpose(roce::QueuePair& qp);

    Fabric& fabric_;
    const u32 id_;
    roce::Engine& engine_;
    Port* const port_;
    // For this turn. Null while there are none.
    const Instruments::Set* instruments_ = nullptr;
    roce::Outbox outbox_;
    roce::QueuePair* last_receiver_ = nullptr;
    // The outbox's buffers. Those of frames that stay on this core are used again at once, while they are in cache.
    std::array<rte_mbuf*, roce::Outbox::capacity> buffers_{};
    std::array<u8*, roce::Outbox::capacity> frames_{};
    bool buffers_missing_ = true;
    // Frames for other cores. While any wait here, this core takes on no more.
    std::vector<std::vector<Mailbox::Delivery>> outbound_;
    bool has_outbound_ = false;
    std::vector<rte_mbuf*> for_uplink_;
    Time last_stream_;
    DelayLine delayed_;
};

}  // namespace pvroce::pmd

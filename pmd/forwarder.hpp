// One core's share of the switch: it carries RoCE frames between its engine, the other cores and the uplink.
#pragma once

#include "emu/diag/delay_line.hpp"
#include "emu/roce/engine.hpp"
#include "pmd/instruments.hpp"
#include "pmd/mailbox.hpp"
#include "pmd/port/port.hpp"
#include "pmd/switch.hpp"

namespace pvroce::pmd {

// What the cores share.
struct Fabric {
    // Gives the fabric a mailbox for each core, and enough buffers for them. The port has been set, if there is one.
    Result<> prepare(u32 cores);

    Pool pool;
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

    // Whether it waits for another core, which is likely to catch up at any moment.
    [[nodiscard]] bool is_held_up() const { return is_pushed_back() || buffers_missing_; }
    // Whether something can happen that will not wake the core.
    [[nodiscard]] bool must_poll() const;
    // Passes on what the engine's timers have left for other cores.
    void end_turn() {
        if (has_outbound_) hand_over();
    }
    // Whether another thread has left it work.
    [[nodiscard]] bool has_mail() const;
    [[nodiscard]] Time deadline() const { return delayed_.deadline(); }
    [[nodiscard]] Time last_stream() const { return last_stream_; }

private:
    using FdbEntry = Switch::FdbEntry;
    using Delivery = Mailbox::Delivery;

    // What did not fit another core's inbox. While any waits here, the QPs that send to that core are held.
    struct Outbound {
        std::vector<Delivery> waiting;
        // When the core last took any.
        Time stuck_since = never;
    };

    bool receive_from_other_cores();
    bool receive_from_uplink();
    bool transmit();
    void route(rte_mbuf* buffer, const roce::Adapter* origin, roce::QueuePair* sender);
    // Gives the egress.
    u8 deliver(const Delivery& delivery, const FdbEntry& entry, const wire::KnownIcrc& known = {});
    void receive_run(roce::QueuePair& receiver, u32& index);
    void send_out(rte_mbuf* buffer, const roce::Adapter& origin, roce::QueuePair* sender);
    void note_uplink_burst(std::size_t frames);
    bool replace_buffers();

    // Queues between cores, in forwarder_backlog.cpp.
    void queue_for(u32 core, const Delivery& delivery, const FdbEntry& entry);
    bool hand_over();
    [[nodiscard]] bool waits_for_core(Duration longest) const;
    [[nodiscard]] bool is_pushed_back() const;
    [[nodiscard]] u64 full_egresses() const;
    roce::Backlog find_backlog(const roce::QueuePair& qp, bool may_ask);
    void take_notice(const Delivery& delivery, roce::QueuePair* qp);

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
    roce::TxBatch tx_batch_;
    roce::QueuePair* last_receiver_ = nullptr;
    // The outbox's buffers. Those of frames that stay on this core are used again at once, while they are in cache.
    std::array<rte_mbuf*, roce::TxBatch::capacity> buffers_{};
    std::array<u8*, roce::TxBatch::capacity> frames_{};
    bool buffers_missing_ = true;
    std::vector<Outbound> outbound_;
    bool has_outbound_ = false;
    std::vector<rte_mbuf*> for_uplink_;
    Time last_stream_;
    diag::DelayLine delayed_;
};

}  // namespace pvroce::pmd

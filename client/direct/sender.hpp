// Carries out a QP's send queue while the daemon has lent it. It does WRITEs, READs and atomics itself. SENDs, and
// WRITEs that must not pass one, go into the flow's ring, and are done when the receiver has placed them. At the first
// request that is not routine, it hands the queue back.
#pragma once

#include "client/direct/peer_memory.hpp"
#include "emu/queue/totals.hpp"

namespace pvroce::client::direct {

class Sender {
public:
    explicit Sender(const Endpoint& endpoint);

    // For the requests that have just been written. The caller holds the send queue's lock. If it returns false, the
    // daemon has the queue, and the caller has to publish them and ring as usual.
    bool post();

    // For these three, the caller holds the send CQ's lock.
    void poll() {
        if (has_requests()) poll_requests();
    }
    // Leaves what is unfinished to the daemon.
    void stop_polling();
    // Returns true if nothing has been posted since the last call.
    bool unlist_if_idle();
    [[nodiscard]] Host& host() const { return endpoint_.host; }

    // The send CQ's lock guards a change, and the send queue's lock a change to false as well.
    bool is_listed = false;
    Passes passes;

private:
    // What became of a request: it is done, it is in the ring, or it has to wait for the receiver or for the daemon.
    enum class Step : u8 { done, pushed, waits, for_daemon };
    // A request in the send queue.
    struct Request {
        const abi::SendWqe& wqe;
        const queue::Opcode& opcode;
        std::span<const abi::Sge> sges;
        // Set in place of the SGEs.
        u8* inline_data;
        u64 length;
    };

    [[nodiscard]] bool has_requests() const {
        return qp_.sq.consumer().load(std::memory_order_relaxed) != qp_.sq.producer().load(std::memory_order_relaxed);
    }
    void poll_requests();
    [[nodiscard]] bool has_waited_too_long();
    [[nodiscard]] bool looks_routine(u32 index) const;
    // Makes a pass over the queue, and returns false if the daemon has it. `in_poll` is whether the caller holds the
    // send CQ's lock.
    bool run(bool in_poll, bool gives_up = false);
    // These two return false if the daemon is needed.
    bool start_requests();
    bool retire(bool in_poll);
    void note_placed();
    void count_done(const Request& request);

    [[nodiscard]] Request request_at(u32 index) const;
    bool find_bytes(const Request& request, u32 access, LocalBytes& bytes) const;
    Step start(const Request& request);
    Step copy(const Request& request);
    Step atomic(const Request& request);
    Step push(const Request& request);
    [[nodiscard]] std::optional<u32> take_buffer(u32 size);

    const Endpoint& endpoint_;
    const QpView& qp_;
    Flow& flow_;
    SendState& state_;
    PeerMemory peer_;
    const u32 mtu_shift_;

    // The send queue's lock guards the rest. These four are copies of the shared counts while a pass lasts.
    u32 head_ = 0;
    u32 done_ = 0;
    u32 started_ = 0;
    u32 pushed_ = 0;
    queue::Totals totals_{};
    // The requests before this one have been posted. A batch that is being built may have taken slots beyond it.
    u32 posted_ = 0;
    // Counts of the buffer's bytes: all that have been taken, and those that were when each message was pushed.
    u32 buffer_taken_ = 0;
    std::array<u32, Flow::slots> buffer_taken_before_{};
    bool was_used_ = true;
    // As it was when the last message was pushed.
    u32 needs_daemon_seen_ = 0;

    // Requests that go straight to the daemon, and how many will after the next wait that is too long.
    u32 skipped_ = 0;
    u32 next_skipped_ = 0;
    // Of the wait for the receiver.
    u32 fruitless_polls_ = 0;
    Time waiting_since_;
    // Small WRITEs by system call that have followed each other closely, and when the last one ended.
    u32 streak_ = 0;
    Time last_call_ended_;
};

}  // namespace pvroce::client::direct

// The side of a QP that turns send requests into packets, and responses into completions.
#pragma once

#include <memory>

#include "emu/queue/work_queue.hpp"
#include "emu/roce/tx_batch.hpp"
#include "emu/wire/packet.hpp"

namespace pvroce::roce {

class QueuePair;

// A request that has its PSNs. One that sends nothing has no packets.
struct StartedRequest {
    u64 wr_id;
    Psn first;
    u32 packets;
    u32 length;
    u8 opcode;
    bool signaled;

    [[nodiscard]] Psn end() const { return first + packets; }
    [[nodiscard]] bool is_long_read() const { return opcode == PVRDMA_WR_RDMA_READ && packets > tunables::read_piece; }
    [[nodiscard]] bool awaits_response() const {
        return opcode == PVRDMA_WR_RDMA_READ || opcode == PVRDMA_WR_ATOMIC_CMP_AND_SWP ||
               opcode == PVRDMA_WR_ATOMIC_FETCH_AND_ADD;
    }
};

// What a requester needs only while it has work in flight. Cores pool these, so that an idle QP stays small.
struct Flight {
    struct Copy {
        std::optional<u32> index;
        queue::SendRequest request;
    };
    // The queue index that requests[0] stands for, so that a short flight keeps to the first cache lines.
    u32 base = 0;
    Copy sending;
    Copy reading;
    std::array<StartedRequest, tunables::requests_in_flight> requests;
};

class Requester {
public:
    explicit Requester(QueuePair& qp) : qp_{qp} {}

    // Forgets all that is in flight. The send queue's head is where work resumes.
    void abandon();
    // Also forgets what it has learnt of the path.
    void start_afresh(Psn psn);

    // Sends up to `budget` packets, and returns whether it got anywhere.
    bool transmit(TxBatch& batch, u32 budget);
    void receive(const wire::Packet& packet);
    // Both return whether it has spent a retry.
    bool expire();
    bool on_backlog_report(bool waiting);
    // The oldest request's response could not be copied to its buffers.
    void fail_copy() { fail_oldest(PVRDMA_WC_LOC_PROT_ERR, {Cause::memory_fault}); }
    void heed_congestion();

    [[nodiscard]] Time deadline() const { return rnr_until_ != never ? rnr_until_ : std::min(timeout_at_, probe_at_); }
    [[nodiscard]] bool in_flight() const { return flight_ != nullptr; }
    [[nodiscard]] bool has_unstarted() const;
    [[nodiscard]] bool has_unsent() const { return next_ != end_ || has_unstarted(); }
    [[nodiscard]] Psn next_unused() const { return end_; }

private:
    // Sending, in requester_send.cpp.
    bool send_probe(TxBatch& batch);
    bool send_burst(TxBatch& batch, u32 budget);
    bool send_packets(TxBatch& batch, u32 budget, bool one_by_one);
    bool start_next();
    [[nodiscard]] bool has_most_reads_out() const;
    [[nodiscard]] Psn end_of_packet(const StartedRequest& started) const;
    [[nodiscard]] bool wants_ack() const;
    [[nodiscard]] bool window_is_open() const;
    QpError run_locally(const queue::SendRequest& request) const;
    QpError send_packet(TxBatch& batch, const StartedRequest& started, const queue::SendRequest& request);
    QpError send_datagram(TxBatch& batch, wire::Headers& headers, const queue::SendRequest& request);
    QpError add_payload(TxBatch& batch, const wire::HeaderTemplate& header_template, const wire::Headers& headers,
                        const queue::SendRequest& request, u32 offset, u32 size);
    void refuse(u32 index, const QpError& error, u32 opcode);

    // In short_path.cpp.
    void send_singles(TxBatch& batch, u32 budget);

    // Responses, in requester_receive.cpp.
    void on_acknowledge(const wire::Headers& headers);
    void on_response(const wire::Packet& packet);
    void on_rnr_nak(u8 timer);
    bool acknowledge_before(Psn psn);

    // Shared by both, in requester.cpp.
    [[nodiscard]] StartedRequest& record(u32 index) const {
        return flight_->requests[(index - flight_->base) % tunables::requests_in_flight];
    }
    void start_at(Psn psn);
    QpError load(Flight::Copy& copy, u32 index) const;
    void advance_to(Psn psn);
    void retire_finished();
    void fail_oldest(abi::WcStatus status, const QpError& error);
    void seek(Psn psn);
    void go_back(bool one_packet_first);
    void grow_window(u32 arrived);
    void repair_loss();
    void note_round_trip(Duration sample);

    // Timers, in requester_timers.cpp.
    void note_sent();
    void restart_timers();
    void stop_timers();
    void probe();
    bool time_out();
    void postpone_timeout();
    void spend_retry();
    void back_off();
    [[nodiscard]] Duration probe_wait() const;

    QueuePair& qp_;
    std::unique_ptr<Flight> flight_;
    // Send queue indices: head <= cursor_ <= started_. The cursor's request holds next_.
    u32 cursor_ = 0;
    u32 started_ = 0;
    // unacked_ <= next_ <= sent_ <= end_: the oldest unacknowledged, the next to send, the first never sent, and
    // the first that no request has.
    Psn unacked_;
    Psn next_;
    Psn sent_;
    Psn end_;
    u32 window_ = tunables::largest_window;
    // Packets that have arrived since the window last changed.
    u32 window_credit_ = 0;
    // Packets that were out when congestion last shrank the window. Their marks are old news.
    u32 stale_packets_ = 0;
    // What a fault has in store for the next request to start.
    abi::WcStatus injected_ = PVRDMA_WC_SUCCESS;
    u8 awaiting_response_ = 0;
    u8 long_reads_ = 0;
    u8 retries_ = 0;
    u8 rnr_retries_ = 0;
    u8 probes_ = 0;
    // Of the two that make a probe.
    u8 probe_packets_due_ = 0;
    // Each holds until the next progress: only one packet may be out, and a gap has already been acted on.
    bool one_packet_ = false;
    bool went_back_ = false;
    // Whether the newest packet will draw an answer. If not, one more may go, however full the window is.
    bool answer_asked_ = true;
    bool was_answered_ = false;
    // The peer's core has been asked about its queues. Until there is progress, the timers wait for its report.
    bool report_is_due_ = false;
    bool awaits_report_ = false;
    Time timeout_at_ = never;
    Time probe_at_ = never;
    Time rnr_until_ = never;
    // When the peer first said that it had no receive. Time::min() once that has been explained.
    Time rnr_since_ = never;
    // One packet at a time is timed.
    Psn timed_;
    Time timed_since_ = never;
    Duration round_trip_{0};
    Duration jitter_{0};
};

}  // namespace pvroce::roce

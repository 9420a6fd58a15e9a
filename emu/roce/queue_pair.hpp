// A QP of the software transport: its state, and what its requester and responder share.
#pragma once

#include <map>

#include "emu/base/intrusive_queue.hpp"
#include "emu/rm/context.hpp"
#include "emu/roce/adapter.hpp"
#include "emu/roce/checkpoint.hpp"
#include "emu/roce/rate_control.hpp"
#include "emu/roce/requester.hpp"
#include "emu/roce/responder.hpp"

namespace pvroce::roce {

class Engine;
class FairQueue;

// Where the switch queues a QP's frames. The numbers below these are those of other poll cores.
namespace egress {
inline constexpr u8 uplink = abi::limits::cores;
// Stands for every core, for QPs whose datagrams can each go to a different one.
inline constexpr u8 datagrams = uplink + 1;
// The frames are received at once.
inline constexpr u8 none = datagrams + 1;
constexpr u64 bit(u32 number) { return u64{1} << number; }
}  // namespace egress

using Timers = std::multimap<Time, QueuePair*>;

class QueuePair final : public rm::Qp {
public:
    QueuePair(Adapter& owner, rm::QpSetup setup, Qpn qpn);

    void wake() override;
    void leave() override;
    void modify(const rm::QpChange& change) override;
    void fail(const QpError& error) override;
    bool flush_batch() override { return flush_some(flush_batch_size); }
    [[nodiscard]] abi::QpAttributes query() const override;
    [[nodiscard]] std::optional<u32> peers_core() const override;

    void receive(const wire::Packet& packet);
    // Does what is due, and returns whether the QP should be visited again.
    bool visit(TxBatch& batch, u32 budget) {
        return rate_control.is_limited() ? serve_at_rate(batch, budget) : serve(batch, budget);
    }
    // Sends the CNP and the ACK that are due.
    void answer(TxBatch& batch);
    [[nodiscard]] Time deadline() const { return std::min(requester.deadline(), resume_at_); }
    void expire();
    // Whether the peer's core found answers for this QP still waiting to be sent.
    void on_backlog_report(bool waiting);
    [[nodiscard]] bool owes_answers_to(Qpn peer) const {
        return responder.has_output() && attributes.dest_qpn == raw(peer);
    }
    // False while a guest has unbound the GID that the QP was connected from.
    bool has_its_gid() {
        if (gid_changes_ != device().gid_changes.load(std::memory_order_acquire)) check_gid();
        return has_its_gid_;
    }
    void save(Checkpoint& checkpoint) const;
    // Goes back to the checkpoint, and fails the request that it stands before.
    void fail_copy(const Checkpoint& checkpoint);

    // The rest serves the requester and the responder.
    [[nodiscard]] Engine& engine() const { return adapter.engine(core.load(std::memory_order_relaxed)); }
    [[nodiscard]] rm::Device& device() const { return adapter.device; }
    [[nodiscard]] diag::Traffic& traffic() const {
        return device().counters.on_core(core.load(std::memory_order_relaxed));
    }
    [[nodiscard]] queue::Accessor accessor() const;
    [[nodiscard]] queue::WorkQueue& receive_queue() { return srq != nullptr ? srq->queue : rq; }
    [[nodiscard]] u32 mtu() const { return 1U << mtu_shift_; }
    [[nodiscard]] u32 packets_for(u32 length) const { return length == 0 ? 1 : ((length - 1) >> mtu_shift_) + 1; }
    [[nodiscard]] wire::Service service() const {
        return type == abi::QpType::rc   ? wire::Service::rc
               : type == abi::QpType::uc ? wire::Service::uc
                                         : wire::Service::ud;
    }
    [[nodiscard]] wire::Route route(const rm::GidEntry& source, const abi::AddressAttributes& address, Qpn peer) const;
    [[nodiscard]] wire::Headers new_headers(Psn psn) const { return {.dest_qp = Qpn{attributes.dest_qpn}, .psn = psn}; }
    [[nodiscard]] abi::Cqe new_completion(u64 wr_id, u32 opcode) const {
        abi::Cqe entry{};
        entry.wr_id = wr_id;
        entry.qp = handle;
        entry.opcode = opcode;
        entry.port_num = 1;
        return entry;
    }

    // Fills part of a payload. Returns false if the memory has gone.
    [[nodiscard]] bool read(mem::MrCursor from, wire::TxDescriptor& descriptor, u64 offset, u64 size) const;
    QpError gather(const queue::SgeList& sges, u64 offset, wire::TxDescriptor& descriptor) const;
    // Whether an RC packet is the peer's, and calls for nothing but to be carried out.
    [[nodiscard]] bool is_routine(const wire::Packet& packet) const {
        return type == abi::QpType::rc && !awaiting_first_packet_ &&
               (state() == abi::QpState::rts || state() == abi::QpState::rtr) &&
               packet.headers.pkey == abi::default_pkey && packet.travels(attributes.address.dgid, local_gid_) &&
               wire::ecn_of(packet.ip) != wire::ecn::congested;
    }
    QpError scatter(const rm::Pd* domain, const queue::SgeList& sges, u64 offset, ConstBytes from) const;
    void complete(rm::Cq& cq, const abi::Cqe& entry, bool solicited);
    // Takes what it flushes from `budget`, and returns whether any are left.
    bool flush(queue::WorkQueue& queue, rm::Cq& cq, u32 opcode, u32& budget);
    // These two are in diagnosis.cpp. The second adds what a peer in this daemon knows.
    void report(const QpError& error);
    QpError with_peers_side(QpError error, bool was_ever_answered) const;
    // The status that a fault has in store for a request of this kind, or for a receive.
    [[nodiscard]] abi::WcStatus injected_status(std::optional<wire::Kind> kind) const;
    void schedule();
    // After a send request failed: the error state for RC, and SQE for the others.
    void stop_sending();
    // The flushes follow on the next visit, behind whatever completion the caller is about to add.
    void enter_error(std::optional<abi::Event> event);
    // The same, for a request that the responder refuses. The READs before that request are still answered.
    void enter_error_in_order(std::optional<abi::Event> event);

    Adapter& adapter;
    wire::HeaderTemplate header_template;
    Requester requester{*this};
    Responder responder{*this};
    RateControl rate_control;
    // The switch's: where it queued the QP's last frame, and for the uplink that frame's position in the queue.
    u8 last_egress = egress::none;
    u32 uplink_position = 0;
    // Copied from the client, which may be gone by the time that another core asks.
    const abi::Runs runs = client->runs();
    const bool speaks_for_runs = client->speaks_for_runs();

    // What it last refused, for a peer on any core whose request fails because of that.
    struct Testimony {
        std::atomic<Cause> refusal{Cause::none};
        std::atomic<abi::QpState> state{abi::QpState::reset};
        std::atomic<u32> expected_psn{0};
        // These two are its settings.
        std::atomic<u32> peer{0};
        std::atomic<u8> mtu_shift{0};
    } testimony;

    // The engine's.
    QueueLink<QueuePair> run_link;
    FairQueue* run_queue = nullptr;
    QueueLink<QueuePair> answer_link;
    // Holds the QP's entry while that is out of the timers, so that arming allocates nothing.
    Timers::node_type spare_timer;
    Timers::iterator timer;

private:
    [[nodiscard]] QpError admit(const wire::Packet& packet) const;
    bool serve(TxBatch& batch, u32 budget);
    bool serve_send_queue(TxBatch& batch, u32 budget);
    bool look_for_posts();
    // Returns whether any are left.
    bool flush_some(u32 budget);
    void check_gid();
    void raise(abi::Event event) const { client->events().raise(event, handle); }

    // Congestion, in congestion.cpp.
    void on_congestion_mark(bool on_response);
    void on_cnp();
    bool serve_at_rate(TxBatch& batch, u32 budget);

    Gid local_gid_;
    u32 gid_changes_ = 0;
    bool has_its_gid_ = true;
    // When a QP that is ahead of its rate may go on.
    Time resume_at_ = never;
    Time next_cnp_at_ = Time::min();
    bool owes_cnp_ = false;
    u8 mtu_shift_ = std::countr_zero(wire::largest_path_mtu);
    // Events that are still to be raised, once each.
    bool awaiting_first_packet_ = false;
    bool awaiting_last_wqe_ = false;
    bool draining_ = false;
};

}  // namespace pvroce::roce

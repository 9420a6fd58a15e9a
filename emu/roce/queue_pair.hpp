// A QP of the software transport: its state, and what its requester and responder share.
#pragma once

#include <map>

#include "emu/base/intrusive_queue.hpp"
#include "emu/rm/client.hpp"
#include "emu/roce/adapter.hpp"
#include "emu/roce/rate_control.hpp"
#include "emu/roce/requester.hpp"
#include "emu/roce/responder.hpp"

namespace pvroce::roce {

class Engine;

using Timers = std::multimap<Time, QueuePair*>;

class QueuePair final : public rm::Qp {
public:
    QueuePair(Adapter& owner, rm::QpSetup setup, Qpn qpn);

    void wake() override;
    void leave() override;
    void modify(const rm::QpChange& change) override;
    void fail(const Fault& fault) override;
    [[nodiscard]] abi::QpAttributes query() const override;
    [[nodiscard]] std::optional<u32> peers_core() const override;

    void receive(const wire::Packet& packet);
    // Does what is due, and returns whether the QP should be visited again.
    bool visit(Outbox& outbox, u32 budget) {
        return rate_control.is_limited() ? serve_at_rate(outbox, budget) : serve(outbox, budget);
    }
    // Sends the CNP and the ACK that are due.
    void answer(Outbox& outbox);
    [[nodiscard]] Time deadline() const { return std::min(requester.deadline(), resume_at_); }
    void expire();

    // The rest serves the requester and the responder.
    [[nodiscard]] Engine& engine() const { return adapter.engine(core.load(std::memory_order_relaxed)); }
    [[nodiscard]] rm::Device& device() const { return adapter.device; }
    [[nodiscard]] rm::Traffic& traffic() const {
        return device().counters.on_core(core.load(std::memory_order_relaxed));
    }
    [[nodiscard]] rm::Accessor accessor() const { return {pd, number}; }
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
    [[nodiscard]] bool read(mem::Place from, wire::Draft& draft, u64 offset, u64 size) const;
    Fault gather(const rm::SgeList& sges, u64 offset, wire::Draft& draft) const;
    // Whether an RC packet is the peer's, and calls for nothing but to be carried out.
    [[nodiscard]] bool is_routine(const wire::Packet& packet) const {
        return type == abi::QpType::rc && !awaiting_first_packet_ &&
               (state() == abi::QpState::rts || state() == abi::QpState::rtr) &&
               packet.headers.pkey == abi::default_pkey && packet.travels(attributes.address.dgid, local_gid_) &&
               wire::ecn_of(packet.ip) != wire::ecn::congested;
    }
    Fault scatter(const rm::Pd* domain, const rm::SgeList& sges, u64 offset, ConstBytes from) const;
    void complete(rm::Cq& cq, const abi::Cqe& entry, bool solicited);
    void flush(rm::WorkQueue& queue, rm::Cq& cq, u32 opcode);
    // These two are in diagnosis.cpp. The second adds what a peer in this daemon knows.
    void report(const Fault& fault);
    Fault with_peers_side(Fault fault, bool was_ever_answered) const;
    // The status that a fault has in store for a request of this kind, or for a receive.
    [[nodiscard]] abi::WcStatus injected_status(std::optional<wire::Kind> kind) const;
    void schedule();
    // After a send request failed: the error state for RC, and SQE for the others.
    void stop_sending();
    // The flushes follow on the next visit, behind whatever completion the caller is about to add.
    void enter_error(std::optional<abi::Event> event);

    Adapter& adapter;
    wire::Envelope envelope;
    Requester requester{*this};
    Responder responder{*this};
    RateControl rate_control;
    // Whether the switch sent its last frame to the uplink.
    bool uses_uplink = false;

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
    QueueLink<QueuePair> hold_link;
    QueueLink<QueuePair> answer_link;
    // Holds the QP's entry while that is out of the timers, so that arming allocates nothing.
    Timers::node_type spare_timer;
    Timers::iterator timer;

private:
    [[nodiscard]] Fault admit(const wire::Packet& packet) const;
    bool serve(Outbox& outbox, u32 budget);
    bool serve_send_queue(Outbox& outbox, u32 budget);
    bool look_for_posts();
    void flush_all();
    void raise(abi::Event event) const { client->events().raise(event, handle); }

    // Congestion, in congestion.cpp.
    void on_congestion_mark(bool on_response);
    void on_cnp();
    bool serve_at_rate(Outbox& outbox, u32 budget);

    Gid local_gid_;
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

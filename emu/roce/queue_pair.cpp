#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

using abi::QpState;

// Calls `move` for each checked piece of an SGE list. The list is long enough.
template <class Move>
Fault walk(const queue::KeyTable& keys, const queue::Accessor& accessor, const queue::SgeList& sges, u64 offset,
           u64 size, u32 access, Move move) {
    for (u64 index = 0, done = 0; done < size; ++index) {
        if (index == sges.count) return {Cause::bad_length, {offset + size, sges.length}};
        const abi::Sge& sge = sges.entries[index];
        if (offset >= sge.length) {
            offset -= sge.length;
            continue;
        }
        const u64 length = std::min(sge.length - offset, size - done);
        mem::Place place;
        if (const Fault fault = keys.check(accessor, {Key{sge.lkey}, sge.addr + offset, length}, access, place))
            return fault;
        if (!move(place, done, length)) return {Cause::memory_fault};
        done += length;
        offset = 0;
    }
    return {};
}

}  // namespace

QueuePair::QueuePair(Adapter& owner, rm::QpSetup setup, Qpn qpn) : Qp{std::move(setup), qpn}, adapter{owner} {
    Timers scratch;
    spare_timer = scratch.extract(scratch.emplace(never, this));
}

void QueuePair::wake() {
    if (!shows(abi::qp_status::attended)) show(abi::qp_status::attended, true);
    schedule();
    engine().arm(*this);
}

void QueuePair::leave() { engine().forget(*this); }

void QueuePair::schedule() { engine().schedule(*this); }

abi::QpAttributes QueuePair::query() const {
    abi::QpAttributes now = attributes;
    now.sq_psn = requester.next_unused().value();
    now.rq_psn = responder.expected().value();
    now.sq_draining = draining_ && requester.in_flight() ? 1 : 0;
    return now;
}

std::optional<u32> QueuePair::peers_core() const {
    const Adapter* const far = engine().find_adapter(attributes.address.dmac);
    const QueuePair* const peer = far != nullptr ? far->find(Qpn{attributes.dest_qpn}) : nullptr;
    return peer != nullptr ? std::optional{peer->core.load()} : std::nullopt;
}

void QueuePair::modify(const rm::QpChange& change) {
    namespace bit = abi::qp_mask;
    const QpState from = state();
    const QpState to = change.attributes.state;
    if (to == QpState::error) return enter_error(std::nullopt);
    attributes = change.attributes;
    awaiting_first_packet_ = to == QpState::rtr && !is_datagram();
    draining_ = from == QpState::rts && to == QpState::sqd;
    if (to == QpState::reset) {
        leave();
        sq.clear();
        rq.clear();
        requester.abandon();
        requester.start_afresh({});
        responder.reset();
        rate_control = {};
        testimony.refusal = Cause::none;
        testimony.state = to;
        testimony.peer = 0;
        resume_at_ = never;
        awaiting_last_wqe_ = owes_cnp_ = false;
        last_egress = egress::none;
        return show(abi::qp_status::attended | abi::qp_status::takes_receives, false);
    }

    if ((change.mask & bit::path_mtu) != 0)
        mtu_shift_ = static_cast<u8>(std::countr_zero(abi::mtu_bytes(attributes.path_mtu)));
    if ((change.mask & bit::rq_psn) != 0) responder.start_at(Psn{attributes.rq_psn});
    if ((change.mask & bit::sq_psn) != 0) requester.start_afresh(Psn{attributes.sq_psn});
    if ((change.mask & bit::address) != 0) {
        testimony.peer = attributes.dest_qpn;
        testimony.mtu_shift = mtu_shift_;
        local_gid_ = change.source.gid;
        has_its_gid_ = true;
        envelope = wire::Envelope{route(change.source, attributes.address, Qpn{attributes.dest_qpn})};
    }
    // Until a doorbell has rung, a new QP's ring is left alone.
    if (to >= QpState::rts && (from != QpState::rtr || shows(abi::qp_status::attended))) wake();
}

// The QP only falls silent, so an address that comes straight back costs no connection.
void QueuePair::check_gid() {
    gid_changes_ = device().gid_changes.load(std::memory_order_acquire);
    has_its_gid_ = is_datagram() || local_gid_.is_empty() || device().gids.holds(local_gid_);
    if (!has_its_gid_) report({Cause::bad_gid, {attributes.address.sgid_index}});
}

queue::Accessor QueuePair::accessor() const { return {pd, number, engine().copier}; }

wire::Route QueuePair::route(const rm::GidEntry& source, const abi::AddressAttributes& address, Qpn peer) const {
    const bool heeds_marks = !is_datagram() && (address.traffic_class & wire::ecn::congested) == 0;
    return {.source_mac = device().mac,
            .dest_mac = address.dgid.is_multicast() ? wire::multicast_mac(address.dgid) : address.dmac,
            .source = source.gid,
            .dest = address.dgid,
            .vlan = device().vlan_of(source),
            .priority = static_cast<u8>(address.service_level & 7),
            .traffic_class = static_cast<u8>(address.traffic_class | (heeds_marks ? wire::ecn::capable : 0)),
            .hop_limit = address.hop_limit != 0 ? address.hop_limit : wire::Route{}.hop_limit,
            .source_port = wire::source_port_for(address.flow_label, number, peer),
            .flow_label = address.flow_label};
}

void QueuePair::fail(const Fault& fault) {
    report(fault);
    enter_error(abi::Event::qp_fatal);
}

void QueuePair::stop_sending() {
    if (type == abi::QpType::rc) return enter_error(std::nullopt);
    attributes.state = QpState::sqe;
    requester.abandon();
    engine().schedule_flush(*this);
}

void QueuePair::enter_error(std::optional<abi::Event> event) {
    responder.drop_replies();
    enter_error_in_order(event);
}

void QueuePair::enter_error_in_order(std::optional<abi::Event> event) {
    if (state() == QpState::error) return;
    attributes.state = QpState::error;
    awaiting_first_packet_ = draining_ = false;
    awaiting_last_wqe_ = srq != nullptr;
    requester.abandon();
    show(abi::qp_status::takes_receives, true);
    engine().schedule_flush(*this);
    if (event) raise(*event);
}

void QueuePair::save(Checkpoint& checkpoint) const {
    checkpoint.send_cq_tail = send_cq->ring.tail;
    checkpoint.recv_cq_tail = recv_cq->ring.tail;
    checkpoint.sq_head = sq.head;
    checkpoint.rq_head = srq != nullptr ? srq->queue.head : rq.head;
    responder.save(checkpoint);
}

void QueuePair::fail_copy(const Checkpoint& checkpoint) {
    send_cq->ring.tail = checkpoint.send_cq_tail;
    recv_cq->ring.tail = checkpoint.recv_cq_tail;
    sq.head = checkpoint.sq_head;
    receive_queue().head = checkpoint.rq_head;
    // Only on RC do received packets retire requests, and there the QP is about to fail.
    if (type == abi::QpType::rc) requester.abandon();
    responder.restore(checkpoint);
    checkpoint.target == Target::response ? requester.fail_copy() : responder.fail_copy(checkpoint.target);
}

Fault QueuePair::admit(const wire::Packet& packet) const {
    const wire::Headers& headers = packet.headers;
    constexpr u16 membership_bit = 0x8000;
    if ((headers.pkey | membership_bit) != abi::default_pkey) return {Cause::bad_pkey, {headers.pkey}};
    if (wire::service_of(headers.opcode) != service() && (headers.opcode != wire::cnp_opcode || is_datagram()))
        return {Cause::wrong_service, {headers.opcode}};
    if (state() < QpState::rtr || state() == QpState::error) return {Cause::qp_not_ready, {0, 0, 0, raw(state())}};
    const bool addressed_here = is_datagram() ? headers.dest_qp == Qpn::multicast || device().gids.holds(packet.dest())
                                              : packet.travels(attributes.address.dgid, local_gid_);
    return addressed_here ? Fault{} : Fault{Cause::wrong_address};
}

[[gnu::noinline]] void QueuePair::receive(const wire::Packet& packet) {
    if (const Fault fault = admit(packet)) return report(fault);
    if (is_datagram()) return responder.receive_datagram(packet);
    if (packet.headers.opcode == wire::cnp_opcode) return on_cnp();
    if (wire::ecn_of(packet.ip) == wire::ecn::congested && packet.headers.info().carries_payload())
        on_congestion_mark(packet.headers.info().is_response());
    if (packet.headers.info().is_response()) return requester.receive(packet);
    if (std::exchange(awaiting_first_packet_, false)) raise(abi::Event::communication_established);
    responder.receive(packet);
}

abi::WcStatus QueuePair::injected_status(std::optional<wire::Kind> kind) const {
    diag::Injector* const injector = engine().injector;
    return injector == nullptr || number == Qpn::gsi ? PVRDMA_WC_SUCCESS
                                                     : injector->spoils(client->party(number), kind);
}

bool QueuePair::serve(Outbox& outbox, u32 budget) {
    // Responses go first, but leave room for requests.
    const u32 mark = outbox.size();
    const bool sends_too = requester.in_flight() || requester.has_unstarted();
    const bool answered = responder.has_output() && responder.transmit(outbox, sends_too ? (budget + 1) / 2 : budget);
    const u32 used = outbox.size() - mark;
    if (used >= budget) return true;
    return serve_send_queue(outbox, budget - used) || answered || responder.has_output();
}

bool QueuePair::serve_send_queue(Outbox& outbox, u32 budget) {
    if (state() == QpState::error || state() == QpState::sqe) {
        // From here on, each post rings a doorbell.
        if (shows(abi::qp_status::attended)) show(abi::qp_status::attended, false);
        return flush_some(budget);
    }
    if (shows(abi::qp_status::attended) && !look_for_posts()) return true;
    if (state() >= QpState::rts && requester.transmit(outbox, budget)) return true;
    if (draining_ && !requester.in_flight()) {
        draining_ = false;
        engine().publisher.publish();
        if (attributes.notify_drained != 0) raise(abi::Event::sq_drained);
    }
    // A QP that is held up with work waiting stays attended: an ACK, a timer or a change of state brings it back.
    if (requester.has_unstarted() || !shows(abi::qp_status::attended)) return false;
    show(abi::qp_status::attended, false);
    if (look_for_posts() && !requester.has_unstarted()) return false;
    show(abi::qp_status::attended, true);
    return true;
}

bool QueuePair::look_for_posts() {
    const Fault fault = sq.refresh_tail();
    if (fault) fail(fault);
    return !fault;
}

bool QueuePair::flush_some(u32 budget) {
    if (state() != QpState::error && state() != QpState::sqe) return false;
    const bool has_sends = flush(sq, *send_cq, PVRDMA_WC_SEND, budget);
    requester.abandon();
    if (has_sends || state() != QpState::error) return has_sends;
    if (responder.flush_receives(budget)) return true;
    if (std::exchange(awaiting_last_wqe_, false)) {
        engine().publisher.publish();
        raise(abi::Event::last_wqe_reached);
    }
    return false;
}

bool QueuePair::flush(queue::WorkQueue& queue, rm::Cq& cq, u32 opcode, u32& budget) {
    // After a bad index, only the requests that were seen before it are flushed.
    (void)queue.refresh_tail();
    for (; queue.head != queue.tail && budget != 0; --budget) {
        abi::Cqe entry = new_completion(queue.wr_id(queue.head), opcode);
        entry.status = PVRDMA_WC_WR_FLUSH_ERR;
        engine().publisher.retire(queue);
        complete(cq, entry, false);
    }
    return queue.head != queue.tail;
}

void QueuePair::complete(rm::Cq& cq, const abi::Cqe& entry, bool solicited) {
    const bool had_failed = cq.failed;
    if (const Fault fault = engine().publisher.complete(cq, entry, solicited)) {
        if (!had_failed) report(fault);
        return enter_error(abi::Event::qp_fatal);
    }
    traffic().completions += 1;
    if (entry.status == PVRDMA_WC_SUCCESS) return;
    traffic().error_completions += 1;
    ++totals.error_completions;
}

bool QueuePair::read(mem::Place from, wire::Draft& draft, u64 offset, u64 size) const {
    return engine().copier.read(
        from, draft.payload().subspan(offset, size),
        [&draft](u8* to, const u8* client, u64 count) { draft.fill(to, client, static_cast<u32>(count)); });
}

Fault QueuePair::gather(const queue::SgeList& sges, u64 offset, wire::Draft& draft) const {
    return walk(adapter.keys, accessor(), sges, offset, draft.payload_size, 0,
                [&](mem::Place place, u64 done, u64 length) { return read(place, draft, done, length); });
}

Fault QueuePair::scatter(const rm::Pd* domain, const queue::SgeList& sges, u64 offset, ConstBytes from) const {
    mem::Copier& copier = engine().copier;
    return walk(
        adapter.keys, {domain, number, copier}, sges, offset, from.size(), abi::access::local_write,
        [&](mem::Place place, u64 done, u64 length) { return copier.write(place, from.subspan(done, length)); });
}

}  // namespace pvroce::roce

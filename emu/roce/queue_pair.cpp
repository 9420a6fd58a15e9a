#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

using abi::QpState;

// Calls `move` for each checked piece of an SGE list. The list is long enough.
template <class Move>
QpError walk(const queue::KeyTable& keys, const queue::Accessor& accessor, const queue::SgeList& sges, u64 offset,
             u64 size, u32 access, Move move) {
    for (u64 index = 0, done = 0; done < size; ++index) {
        if (index == sges.count) return {Cause::bad_length, {offset + size, sges.length}};
        const abi::Sge& sge = sges.entries[index];
        if (offset >= sge.length) {
            offset -= sge.length;
            continue;
        }
        const u64 length = std::min(sge.length - offset, size - done);
        mem::MrCursor place;
        if (const QpError error = keys.check(accessor, {Key{sge.lkey}, sge.addr + offset, length}, access, place))
            return error;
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
    if (!has_status(abi::qp_status::sq_no_notify)) set_status(abi::qp_status::sq_no_notify, true);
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
        return set_status(abi::qp_status::sq_no_notify | abi::qp_status::rq_needs_doorbell, false);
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
        header_template = wire::HeaderTemplate{route(change.source, attributes.address, Qpn{attributes.dest_qpn})};
    }
    // Until a doorbell has rung, a new QP's ring is left alone.
    if (to >= QpState::rts && (from != QpState::rtr || has_status(abi::qp_status::sq_no_notify))) wake();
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

void QueuePair::fail(const QpError& error) {
    report(error);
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
    set_status(abi::qp_status::rq_needs_doorbell, true);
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

QpError QueuePair::admit(const wire::Packet& packet) const {
    const wire::Headers& headers = packet.headers;
    constexpr u16 membership_bit = 0x8000;
    if ((headers.pkey | membership_bit) != abi::default_pkey) return {Cause::bad_pkey, {headers.pkey}};
    if (wire::service_of(headers.opcode) != service() && (headers.opcode != wire::cnp_opcode || is_datagram()))
        return {Cause::wrong_service, {headers.opcode}};
    if (state() < QpState::rtr || state() == QpState::error) return {Cause::qp_not_ready, {0, 0, 0, raw(state())}};
    const bool addressed_here = is_datagram() ? headers.dest_qp == Qpn::multicast || device().gids.holds(packet.dest())
                                              : packet.travels(attributes.address.dgid, local_gid_);
    return addressed_here ? QpError{} : QpError{Cause::wrong_address};
}

[[gnu::noinline]] void QueuePair::receive(const wire::Packet& packet) {
    if (const QpError error = admit(packet)) return report(error);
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
                                                     : injector->injects_error(client->endpoint(number), kind);
}

bool QueuePair::serve(TxBatch& batch, u32 budget) {
    // Responses go first, but leave room for requests.
    const u32 mark = batch.size();
    const bool sends_too = requester.in_flight() || requester.has_unstarted();
    const bool answered = responder.has_output() && responder.transmit(batch, sends_too ? (budget + 1) / 2 : budget);
    const u32 used = batch.size() - mark;
    if (used >= budget) return true;
    return serve_send_queue(batch, budget - used) || answered || responder.has_output();
}

bool QueuePair::serve_send_queue(TxBatch& batch, u32 budget) {
    if (state() == QpState::error || state() == QpState::sqe) {
        // From here on, each post rings a doorbell.
        if (has_status(abi::qp_status::sq_no_notify)) set_status(abi::qp_status::sq_no_notify, false);
        return flush_some(budget);
    }
    if (has_status(abi::qp_status::sq_no_notify) && !look_for_posts()) return true;
    if (state() >= QpState::rts && requester.transmit(batch, budget)) return true;
    if (draining_ && !requester.in_flight()) {
        draining_ = false;
        engine().completions.publish();
        if (attributes.notify_drained != 0) raise(abi::Event::sq_drained);
    }
    // A QP that is held up with work waiting stays attended: an ACK, a timer or a change of state brings it back.
    if (requester.has_unstarted() || !has_status(abi::qp_status::sq_no_notify)) return false;
    set_status(abi::qp_status::sq_no_notify, false);
    if (look_for_posts() && !requester.has_unstarted()) return false;
    set_status(abi::qp_status::sq_no_notify, true);
    return true;
}

bool QueuePair::look_for_posts() {
    const QpError error = sq.refresh_tail();
    if (error) fail(error);
    return !error;
}

bool QueuePair::flush_some(u32 budget) {
    if (state() != QpState::error && state() != QpState::sqe) return false;
    const bool has_sends = flush(sq, *send_cq, PVRDMA_WC_SEND, budget);
    requester.abandon();
    if (has_sends || state() != QpState::error) return has_sends;
    if (responder.flush_receives(budget)) return true;
    if (std::exchange(awaiting_last_wqe_, false)) {
        engine().completions.publish();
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
        engine().completions.retire(queue);
        complete(cq, entry, false);
    }
    return queue.head != queue.tail;
}

void QueuePair::complete(rm::Cq& cq, const abi::Cqe& entry, bool solicited) {
    const bool had_failed = cq.failed;
    if (const QpError error = engine().completions.complete(cq, entry, solicited)) {
        if (!had_failed) report(error);
        return enter_error(abi::Event::qp_fatal);
    }
    traffic().completions += 1;
    if (entry.status == PVRDMA_WC_SUCCESS) return;
    traffic().error_completions += 1;
    ++totals.error_completions;
}

bool QueuePair::read(mem::MrCursor from, wire::TxDescriptor& descriptor, u64 offset, u64 size) const {
    return engine().copier.read(
        from, descriptor.payload().subspan(offset, size),
        [&descriptor](u8* to, const u8* client, u64 count) { descriptor.fill(to, client, static_cast<u32>(count)); });
}

QpError QueuePair::gather(const queue::SgeList& sges, u64 offset, wire::TxDescriptor& descriptor) const {
    return walk(adapter.keys, accessor(), sges, offset, descriptor.payload_size, 0,
                [&](mem::MrCursor place, u64 done, u64 length) { return read(place, descriptor, done, length); });
}

QpError QueuePair::scatter(const rm::Pd* domain, const queue::SgeList& sges, u64 offset, ConstBytes from) const {
    mem::Copier& copier = engine().copier;
    return walk(
        adapter.keys, {domain, number, copier}, sges, offset, from.size(), abi::access::local_write,
        [&](mem::MrCursor place, u64 done, u64 length) { return copier.write(place, from.subspan(done, length)); });
}

}  // namespace pvroce::roce

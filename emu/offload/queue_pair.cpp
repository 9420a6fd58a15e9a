#include "emu/offload/poller.hpp"

namespace pvroce::offload {

using abi::QpState;

QueuePair::QueuePair(Poller& owner, rm::QpSetup setup, Qpn qpn)
    : Qp{std::move(setup), qpn}, poller{owner}, backend{owner.backend} {}

void QueuePair::wake() { poller.schedule(*this); }

void QueuePair::leave() { poller.forget(*this); }

void QueuePair::fail(const QpError& error) {
    client->report(number, error);
    enter_error(abi::Event::qp_fatal);
}

void QueuePair::enter_error(std::optional<abi::Event> event) {
    if (std::exchange(attributes.state, QpState::error) == QpState::error) return;
    set_status(abi::qp_status::rq_needs_doorbell, true);
    wake();
    if (event) client->events().raise(*event, handle);
}

void QueuePair::adopt(const abi::QpAttributes& changed) {
    if (changed.state == QpState::error) return enter_error(std::nullopt);
    attributes = changed;
    if (state() == QpState::reset) {
        stale_sends_ = 0;
        sq.clear();
        rq.clear();
    }
    wake();
}

void QueuePair::look_for_posts() {
    for (queue::WorkQueue* const queue : {&sq, &rq}) {
        if (const QpError error = queue->refresh_tail(); error && state() != QpState::error) fail(error);
    }
}

QpError QueuePair::read_send(u32 index, queue::SendRequest& request) const {
    if (const QpError error = sq.read(index, request)) return error;
    if (const QpError error = request.check(type, backend.device.mtu)) return error;
    // The guest has no key that these could change, and the card might let them change someone else's.
    if (abi::is_local(request.wqe.opcode)) return {Cause::bad_binding, {request.wqe.ex.invalidate_rkey}};
    return {};
}

QpError QueuePair::address_of(const queue::SendRequest& request, Gid& source, abi::AddressAttributes& address) const {
    const abi::AddressVector& vector = request.wqe.wr.ud.av;
    address = abi::attributes_of(vector);
    const rm::GidEntry* const entry = backend.device.gids.at(vector.gid_index);
    if (entry == nullptr || entry->gid.is_ipv4() != address.dgid.is_ipv4()) return {Cause::bad_gid, {vector.gid_index}};
    source = entry->gid;
    return {};
}

abi::Cqe QueuePair::retire(queue::WorkQueue& queue, abi::WcStatus outcome) {
    abi::Cqe entry{};
    entry.wr_id = queue.wr_id(queue.head);
    entry.opcode = &queue == &sq ? PVRDMA_WC_SEND : PVRDMA_WC_RECV;
    entry.status = outcome;
    poller.completions.retire(queue);
    return entry;
}

void QueuePair::settle_send(const queue::SendRequest& request, const QpError& error) {
    abi::Cqe entry = retire(sq, error ? queue::local_status(error.cause, request.wqe.opcode) : PVRDMA_WC_SUCCESS);
    entry.vendor_err = raw(error.cause);
    if (error) {
        client->report(number, error);
        if (is_datagram()) {
            attributes.state = QpState::sqe;
        } else {
            enter_error(std::nullopt);
        }
    }
    if (error || signal_all || request.has(abi::send_flag::signaled)) complete(*send_cq, entry);
}

void QueuePair::flush(queue::WorkQueue& queue) {
    while (queue.head != queue.tail && flush_oldest(queue)) {
    }
}

bool QueuePair::flush_stale_sends() {
    while (stale_sends_ != 0 && flush_oldest(sq)) {
    }
    return stale_sends_ == 0;
}

bool QueuePair::flush_oldest(queue::WorkQueue& queue) {
    if (!poller.charge_flush()) {
        wake();
        return false;
    }
    if (&queue == &sq && stale_sends_ != 0) --stale_sends_;
    complete(&queue == &sq ? *send_cq : *recv_cq, retire(queue, PVRDMA_WC_WR_FLUSH_ERR));
    return true;
}

void QueuePair::complete(rm::Cq& cq, abi::Cqe entry) {
    entry.qp = handle;
    entry.port_num = 1;
    const bool had_failed = cq.failed;
    // A card does not say which receives were solicited, so all count as such.
    if (const QpError error = poller.completions.complete(cq, entry, (entry.opcode & PVRDMA_WC_RECV) != 0)) {
        if (!had_failed) client->report(number, error);
        return enter_error(abi::Event::qp_fatal);
    }
    diag::Traffic& traffic = backend.device.counters.on_core(backend.core);
    traffic.completions += 1;
    if (entry.status == PVRDMA_WC_SUCCESS) return;
    traffic.error_completions += 1;
    ++totals.error_completions;
}

}  // namespace pvroce::offload

#include "emu/offload/poller.hpp"

namespace pvroce::offload {

using abi::QpState;

QueuePair::QueuePair(Poller& owner, rm::QpSetup setup, Qpn qpn)
    : Qp{std::move(setup), qpn}, poller{owner}, backend{owner.backend} {}

void QueuePair::wake() { poller.schedule(*this); }

void QueuePair::leave() { poller.forget(*this); }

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
    if (const QpError error = sq.check(request, request.opcode(), type, backend.device.mtu)) return error;
    // The guest has no key that these could change, and the card might let them change someone else's.
    if (request.opcode().is_local()) return {Cause::bad_binding, {request.wqe.ex.invalidate_rkey}};
    return {};
}

QpError QueuePair::address_of(const queue::SendRequest& request, Gid& source, abi::AddressAttributes& address) const {
    const abi::AddressVector& vector = request.wqe.wr.ud.av;
    address = abi::attributes_of(vector);
    const rm::GidEntry* const entry = backend.device.gids.source_for(vector.gid_index, address.dgid);
    if (entry == nullptr) return {Cause::bad_gid, {vector.gid_index}};
    source = entry->gid;
    return {};
}

abi::Cqe QueuePair::retire(queue::WorkQueue& queue, abi::WcStatus outcome) {
    abi::Cqe entry = queue::new_cqe(queue.wr_id(queue.head), handle, &queue == &sq ? PVRDMA_WC_SEND : PVRDMA_WC_RECV);
    entry.status = outcome;
    poller.completions.retire(queue);
    return entry;
}

void QueuePair::settle_send(const queue::SendRequest& request, const QpError& error) {
    abi::Cqe entry = retire(sq, error ? queue::local_status(error.cause, request.opcode()) : PVRDMA_WC_SUCCESS);
    entry.vendor_err = raw(error.cause);
    if (error) {
        report(error);
        stop_sending();
    }
    if (error || signal_all || request.has(abi::send_flag::signaled)) complete(*send_cq, entry);
}

bool QueuePair::flush_until(queue::WorkQueue& queue, u32 end) {
    const u32 first = queue.head;
    const bool is_done = poller.completions.flush(queues, queue, end, poller.flushes_left);
    if (&queue == &sq) stale_sends_ -= std::min(stale_sends_, queue.head - first);
    if (!is_done) wake();
    return is_done;
}

void QueuePair::complete(rm::Cq& cq, const abi::Cqe& entry) {
    // A card does not say which receives were solicited, so all count as such.
    poller.completions.complete(queues, cq, entry, (entry.opcode & PVRDMA_WC_RECV) != 0);
}

}  // namespace pvroce::offload

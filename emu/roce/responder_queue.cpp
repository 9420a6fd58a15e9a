// The responder's use of its receive queue, and datagrams, which need nothing else.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {

// A receive that a dropped message took is kept for the next one.
QpError Responder::take_receive() {
    if (has_receive_) return {};
    rm::Srq* const srq = qp_.srq;
    queue::WorkQueue& queue = qp_.receive_queue();
    if (queue.head == queue.tail || (srq != nullptr && queue.tail - queue.head <= srq->limit)) {
        if (const QpError error = queue.refresh_tail()) {
            if (srq != nullptr) qp_.client->events().raise(abi::Event::srq_error, srq->handle);
            qp_.enter_error(abi::Event::qp_fatal);
            return error;
        }
        if (queue.head == queue.tail) return {Cause::no_receive};
    }
    const QpError error = queue.read(queue.head, receive_);
    has_receive_ = true;
    // Messages on an SRQ can finish in any order, so its slots are freed as they are taken.
    if (srq != nullptr) {
        qp_.engine().completions.retire(queue);
        if (queue.tail - queue.head < srq->limit) {
            srq->limit = 0;
            qp_.client->events().raise(abi::Event::srq_limit_reached, srq->handle);
        }
    }
    const abi::WcStatus status = error ? PVRDMA_WC_LOC_QP_OP_ERR : qp_.injected_status(std::nullopt);
    if (status == PVRDMA_WC_SUCCESS) return {};
    const QpError reason = error ? error : QpError{Cause::injected};
    fail_receive(status, reason.cause);
    return reason;
}

QpError Responder::fill_receive(u32 offset, ConstBytes data) const {
    return qp_.scatter(qp_.srq != nullptr ? qp_.srq->pd : qp_.pd, receive_.sges, offset, data);
}

void Responder::complete_receive(abi::Cqe entry, const wire::Headers& headers) {
    entry.byte_len = received_;
    entry.src_qp = qp_.is_datagram() ? raw(headers.source_qp) : qp_.attributes.dest_qpn;
    if (headers.info().has(wire::trait::immediate)) {
        entry.wc_flags |= PVRDMA_WC_WITH_IMM;
        entry.imm_data = swap_bytes(headers.immediate);
    } else if (headers.info().has(wire::trait::invalidate)) {
        entry.wc_flags |= PVRDMA_WC_WITH_INVALIDATE;
        entry.imm_data = headers.immediate;
    }
    has_receive_ = false;
    if (qp_.srq == nullptr) qp_.engine().completions.retire(qp_.rq);
    qp_.complete(*qp_.recv_cq, entry, headers.solicited);
}

void Responder::fail_receive(abi::WcStatus status, Cause cause) {
    // An earlier copy that has failed comes first, and is dealt with when the run ends.
    if (!qp_.engine().copier.drain()) return;
    abi::Cqe entry = qp_.new_completion(receive_.wr_id, PVRDMA_WC_RECV);
    entry.status = status;
    entry.vendor_err = raw(cause);
    // The completion tells the program, so no event does.
    qp_.enter_error_in_order(std::nullopt);
    received_ = 0;
    complete_receive(entry, {});
}

bool Responder::flush_receives(u32 budget) {
    if (has_receive_) fail_receive(PVRDMA_WC_WR_FLUSH_ERR, Cause::none);
    return qp_.srq == nullptr && qp_.flush(qp_.rq, *qp_.recv_cq, PVRDMA_WC_RECV, budget);
}

void Responder::receive_datagram(const wire::Packet& packet) {
    const QpError error = deliver_datagram(packet);
    if (error) qp_.report(error);
    // A member of a group that only sends still hears itself.
    if (error.cause == Cause::no_receive && packet.headers.dest_qp != Qpn::multicast)
        qp_.client->explain(qp_.number, {Cause::lost_datagram});
}

QpError Responder::deliver_datagram(const wire::Packet& packet) {
    const wire::Headers& headers = packet.headers;
    const bool is_gsi = qp_.type == abi::QpType::gsi;
    const u32 qkey = is_gsi ? abi::gsi_qkey : qp_.attributes.qkey;
    if (headers.qkey != qkey) return {Cause::bad_qkey, {headers.qkey, qkey}};
    if (const QpError error = take_receive()) return error;
    // Anyone can send a datagram, so one that is too long must not fail the QP.
    received_ = abi::grh_size + static_cast<u32>(packet.payload.size());
    if (received_ > receive_.sges.length)
        return {Cause::receive_too_short, {received_, receive_.sges.length}, Hint::with_grh};

    // The IP header stands in for the GRH, at the end of its 40 bytes.
    static constexpr std::array<u8, abi::grh_size - wire::ipv4_size> zeros{};
    const u32 gap = packet.ipv4 ? zeros.size() : 0;
    qp_.engine().note_checkpoint(qp_, Target::receive);
    QpError error = fill_receive(0, {zeros.data(), gap});
    if (!error) error = fill_receive(gap, {packet.ip, abi::grh_size - gap});
    if (!error) error = fill_receive(abi::grh_size, packet.payload);
    if (error) {
        fail_receive(PVRDMA_WC_LOC_PROT_ERR, error.cause);
        return error;
    }

    abi::Cqe entry = qp_.new_completion(receive_.wr_id, PVRDMA_WC_RECV);
    // A guest's provider hands these flags to programs, for which this bit means something else.
    entry.wc_flags = PVRDMA_WC_GRH | (is_gsi ? PVRDMA_WC_WITH_NETWORK_HDR_TYPE : 0);
    entry.network_hdr_type = packet.ipv4 ? PVRDMA_NETWORK_IPV4 : PVRDMA_NETWORK_IPV6;
    // RoCE carries no service level. ConnectX cards give the IP version in its place, and UCX relies on that.
    if (!is_gsi) entry.sl = packet.ipv4 ? 2 : 1;
    store(entry.smac, wire::source_mac(packet.frame));
    complete_receive(entry, headers);
    return {};
}

}  // namespace pvroce::roce

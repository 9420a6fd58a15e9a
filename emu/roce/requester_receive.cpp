// From ACKs, NAKs and responses to completions.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

// The wait that an RNR NAK's five-bit timer asks for: 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 ms and so on.
Duration rnr_wait(u8 code) {
    constexpr std::chrono::microseconds unit{10};
    if (code == 1) return unit;
    const u32 step = code == 0 ? 32 : code;
    return unit * ((step % 2 == 0 ? 2U : 3U) << (step / 2 - 1));
}

}  // namespace

void Requester::receive(const wire::Packet& packet) {
    const wire::Headers& headers = packet.headers;
    if (!flight_ || headers.psn < unacked_ || headers.psn >= sent_) {
        qp_.traffic().duplicates += 1;
        return;
    }
    if (headers.info().kind == wire::Kind::acknowledge) {
        on_acknowledge(headers);
    } else {
        on_response(packet);
    }
    if (has_unsent() || qp_.state() == abi::QpState::sqd) qp_.schedule();
}

// Returns false if a READ or an atomic before `psn` still lacks responses, which are then asked for again.
bool Requester::acknowledge_before(Psn psn) {
    Psn reached = psn;
    for (u32 index = qp_.sq.head; awaiting_response_ != 0 && index != started_ && record(index).first < psn; ++index) {
        if (!record(index).awaits_response()) continue;
        reached = std::max(record(index).first, unacked_);
        break;
    }
    advance_to(reached);
    if (!flight_) return false;
    if (reached != psn && !went_back_) repair_loss();
    return reached == psn;
}

void Requester::on_acknowledge(const wire::Headers& headers) {
    namespace syndrome = wire::syndrome;
    const u8 type = headers.syndrome & syndrome::type_mask;
    if (type == 0) {
        acknowledge_before(headers.psn + 1);
        return;
    }
    if (!acknowledge_before(headers.psn)) return;
    if (type == syndrome::rnr_nak) return on_rnr_nak(headers.syndrome & syndrome::value_mask);

    const u32 peer = qp_.attributes.dest_qpn;
    switch (headers.syndrome) {
    case syndrome::sequence_error:
        if (rnr_until_ == never) repair_loss();
        break;
    case syndrome::invalid_request:
        return fail_oldest(PVRDMA_WC_REM_INV_REQ_ERR, {Cause::remote_invalid_request, {peer}});
    case syndrome::access_error: return fail_oldest(PVRDMA_WC_REM_ACCESS_ERR, {Cause::remote_access_error, {peer}});
    case syndrome::operational_error: return fail_oldest(PVRDMA_WC_REM_OP_ERR, {Cause::remote_operation_error, {peer}});
    default: return fail_oldest(PVRDMA_WC_BAD_RESP_ERR, {Cause::bad_response, {headers.opcode, 0}});
    }
}

void Requester::on_rnr_nak(u8 timer) {
    constexpr u8 for_ever = 7;
    if (rnr_until_ != never) return;
    const u8 allowed = qp_.attributes.rnr_retry;
    if (allowed != for_ever && rnr_retries_++ >= allowed) {
        return fail_oldest(PVRDMA_WC_RNR_RETRY_EXC_ERR,
                           {Cause::rnr_retry_exceeded, {qp_.attributes.dest_qpn, allowed}});
    }
    constexpr std::chrono::seconds suspicious_wait{3};
    rnr_since_ = std::min(rnr_since_, qp_.engine().now());
    if (allowed == for_ever && rnr_since_ != Time::min() && qp_.engine().now() - rnr_since_ >= suspicious_wait) {
        qp_.report({Cause::long_rnr_wait, {qp_.attributes.dest_qpn, suspicious_wait.count()}});
        rnr_since_ = Time::min();
    }
    // The peer is alive.
    retries_ = probes_ = 0;
    stop_timers();
    go_back(true);
    rnr_until_ = qp_.engine().now() + rnr_wait(timer);
    qp_.engine().arm(qp_);
}

void Requester::on_response(const wire::Packet& packet) {
    const wire::Headers& headers = packet.headers;
    if (!acknowledge_before(headers.psn)) return;
    const u32 index = qp_.sq.head;
    const StartedRequest& started = record(index);
    const bool is_read = started.opcode == PVRDMA_WR_RDMA_READ;
    const u32 offset = static_cast<u32>(headers.psn - started.first) * qp_.mtu();
    // A response may restart at any packet type, so only its length is checked.
    const bool matches = is_read ? headers.info().kind == wire::Kind::read_response &&
                                       packet.payload.size() == std::min(started.length - offset, qp_.mtu())
                                 : headers.info().kind == wire::Kind::atomic_acknowledge && started.awaits_response();
    if (!matches)
        return fail_oldest(PVRDMA_WC_BAD_RESP_ERR, {Cause::bad_response, {headers.opcode, packet.payload.size()}});

    if (const QpError error = load(flight_->reading, index)) return fail_oldest(PVRDMA_WC_LOC_QP_OP_ERR, error);
    // The copy may be deferred, so the value needs a home that lasts for the burst.
    const ConstBytes data = is_read ? packet.payload : qp_.engine().keep_for_burst(headers.operand);
    qp_.engine().note_checkpoint(qp_, Target::response);
    if (const QpError error = qp_.scatter(qp_.pd, flight_->reading.request.sges, offset, data)) {
        return fail_oldest(PVRDMA_WC_LOC_PROT_ERR, error);
    }
    advance_to(headers.psn + 1);
}

}  // namespace pvroce::roce

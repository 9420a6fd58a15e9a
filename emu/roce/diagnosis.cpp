// Why a request failed, as its responder saw it. The wire carries too little for that, but a local peer can be asked.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

Hint hint_for_nak(Cause nak, Cause refusal) {
    if (nak == Cause::remote_operation_error)
        return refusal >= Cause::bad_key && refusal <= Cause::out_of_bounds ? Hint::peer_bad_receive : Hint::none;
    switch (refusal) {
    case Cause::bad_key: return Hint::peer_lacks_key;
    case Cause::out_of_bounds: return Hint::peer_bounds;
    case Cause::access_denied: return Hint::peer_mr_access;
    case Cause::wrong_pd: return Hint::peer_pd;
    case Cause::receive_too_short: return Hint::peer_short_receive;
    case Cause::bad_payload_length: return Hint::peer_mtu;
    case Cause::operation_not_enabled: return Hint::peer_qp_access;
    case Cause::misaligned_atomic: return Hint::peer_alignment;
    case Cause::too_many_reads: return Hint::peer_read_limit;
    default: return Hint::none;
    }
}

}  // namespace

[[gnu::noinline]] void QueuePair::report(const QpError& error) {
    testimony.state = state();
    // The packets that follow a fatal one must not hide it.
    if (error.cause != Cause::qp_not_ready || state() != abi::QpState::error) testimony.refusal = error.cause;
    testimony.expected_psn = responder.expected().value();
    client->report(number, error);
}

QpError QueuePair::with_peers_side(QpError error, bool was_ever_answered) const {
    const auto hinted = [&error](Hint hint, u64 value) {
        error.hint = hint;
        error.values[3] = value;
        return error;
    };
    const bool timed_out = error.cause == Cause::retry_exceeded;
    const Adapter* const far = engine().find_adapter(attributes.address.dmac);
    if (far == nullptr) return timed_out && !was_ever_answered ? hinted(Hint::peer_elsewhere, 0) : error;
    const QueuePair* const peer = far->find(Qpn{attributes.dest_qpn});
    if (peer == nullptr) return timed_out ? hinted(Hint::peer_missing, 0) : error;
    const Testimony& theirs = peer->testimony;
    const Cause refusal = theirs.refusal;
    if (error.cause == Cause::bad_response) return theirs.mtu_shift != mtu_shift_ ? hinted(Hint::peer_mtu, 0) : error;
    if (!timed_out) return hinted(hint_for_nak(error.cause, refusal), error.values[3]);

    if (peer->type != type) return hinted(Hint::peer_type, 0);
    const abi::QpState peers_state = theirs.state;
    if (peers_state == abi::QpState::error || (refusal == Cause::qp_not_ready && theirs.peer == 0))
        return hinted(Hint::peer_not_ready, raw(peers_state));
    // Settings that have worked once are not to blame.
    if (was_ever_answered) return error;
    if (theirs.peer != raw(number)) return hinted(Hint::peer_number, theirs.peer);
    if (refusal == Cause::wrong_address) return hinted(Hint::peer_address, 0);
    return refusal == Cause::out_of_sequence ? hinted(Hint::peer_psn, theirs.expected_psn) : error;
}

}  // namespace pvroce::roce

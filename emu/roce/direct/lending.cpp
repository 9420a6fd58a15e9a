#include "emu/roce/direct/lending.hpp"

#include "emu/rm/context.hpp"
#include "emu/roce/queue_pair.hpp"

namespace pvroce::roce::direct {

void review(QueuePair& qp) {
    if (!qp.pairing) return;
    catch_up(qp);
    End& end = qp.pairing->end;
    const bool is_connected = qp.state() >= abi::QpState::rtr && qp.state() != abi::QpState::error;
    // The pair may have been made by a QP that named this one before it was connected.
    if (is_connected && Qpn{qp.attributes.dest_qpn} != end.pair->sides[1 - end.side].number) end.pair->leave(end.side);
    const Terms terms = terms_of(qp);
    qp.pairing->psn_in_terms = terms.next_psn;
    end.pair->set_terms(end.side, terms);
}

void catch_up(QueuePair& qp) {
    if (!qp.pairing) return;
    End& end = qp.pairing->end;
    count_as_responder(qp, end.newly_received());
    const queue::Totals sent = end.newly_sent();
    count_as_requester(qp, sent);
    requester::State& state = qp.requester;
    // Only a peer that scribbles can make the totals move while the daemon has requests in flight.
    if (sent[abi::direct::psns] == 0 || state.in_flight) return;
    state.snd_una += static_cast<u32>(sent[abi::direct::psns]);
    state.snd_nxt = state.snd_max = state.unassigned = state.snd_una;
    state.was_answered = true;
}

bool take_send_queue(QueuePair& qp) {
    if (!qp.pairing || qp.pairing->end.has_send_queue()) return true;
    End& end = qp.pairing->end;
    Environment& environment = qp.environment();
    const QpError error =
        end.take_send_queue(environment.completions, qp.mtu(), qp.state() == abi::QpState::error, environment.now);
    catch_up(qp);
    qp.requester.sending = qp.requester.fetched = qp.sq.tail = qp.sq.head;
    if (error) qp.fail(error);
    qp.set_timer();
    return end.has_send_queue();
}

bool may_lend(QueuePair& qp) {
    if (!qp.pairing || !qp.pairing->end.is_granted || qp.state() != abi::QpState::rts) return false;
    const End& end = qp.pairing->end;
    if (qp.type != abi::QpType::rc) {
        // Nothing acknowledges UC, so only the peer's own state can show that all frames have arrived.
        QueuePair* const peer = reachable_peer(qp);
        if (peer == nullptr || peer->target.has_receive || peer->target.message.operation != queue::Operation::none)
            return false;
        catch_up(*peer);
        if (peer->responder.epsn != qp.requester.snd_nxt) return false;
    }
    if (!end.pair->is_open(end.side) && qp.requester.snd_una != qp.pairing->psn_in_terms)
        end.pair->note_answer(end.side);
    return end.pair->is_open(end.side);
}

void lend_send_queue(QueuePair& qp) {
    // The library's completions must follow the daemon's, at both ends.
    qp.environment().completions.publish();
    qp.sq.tail = qp.sq.head;
    qp.pairing->end.lend_send_queue(qp.environment().now);
    qp.set_timer();
}

void on_timer(QueuePair& qp) {
    const Time now = qp.environment().now;
    if (qp.pairing && qp.pairing->end.look_at <= now && qp.pairing->end.look(now)) qp.wake();
}

}  // namespace pvroce::roce::direct

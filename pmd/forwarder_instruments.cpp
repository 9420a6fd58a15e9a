// The point that every RoCE frame passes once, where faults strike and captures look.
#include "pmd/forwarder.hpp"

namespace pvroce::pmd {
namespace {

diag::Endpoint receiving_endpoint(const Switch::FdbEntry& entry, Qpn qpn, ConstBytes frame) {
    const roce::QueuePair* const qp = entry.adapter->find(qpn);
    if (qp != nullptr && qp->speaks_for_runs) return qp->client->endpoint(qpn, frame, false);
    return {entry.adapter->device.name, qpn, qp != nullptr ? qp->runs : abi::Runs{}};
}

}  // namespace

// Returns whether the frame goes on now.
bool Forwarder::inspect(Bytes frame, roce::QueuePair* sender) {
    const roce::Adapter* const origin = sender != nullptr ? &sender->adapter : nullptr;
    const diag::Endpoint from =
        sender != nullptr ? sender->client->endpoint(sender->number, frame, true) : diag::Endpoint{};
    diag::Verdict verdict{.due = engine_.now()};
    if (!instruments_->faults.empty() && !wire::peek_transport(frame).empty()) {
        // A multicast frame counts only as its sender's, or one member's fault would strike the others.
        const FdbEntry* entry = nullptr;
        diag::Endpoint to;
        if (!wire::destination_mac(frame.data()).is_group()) {
            fabric_.roce_switch.route(origin, frame, [&](const FdbEntry& found, Qpn qpn, const wire::KnownIcrc&) {
                entry = &found;
                to = receiving_endpoint(found, qpn, frame);
            });
        }
        for (const auto& rule : instruments_->faults) {
            const bool as_sender = sender != nullptr && rule->covers(from);
            if (!as_sender && !rule->covers(to)) continue;
            // QP 1 is the device's own, and could not be brought back.
            if (rule->spec.qp_error && (as_sender ? from.qpn : to.qpn) == Qpn::gsi) continue;
            rule->judge(frame, verdict);
            if (std::exchange(verdict.fails_qp, false) && (as_sender || entry != nullptr))
                as_sender ? fail_on_purpose(*sender)
                          : (void)deliver({nullptr, {entry->id, to.qpn}, Delivery::Kind::failure}, *entry);
            if ((verdict.notes & abi::capture::note::dropped) != 0) break;
        }
    }
    const FdbEntry* const home =
        origin != nullptr && verdict.notes != 0 ? fabric_.roce_switch.find(origin->device.mac) : nullptr;
    const bool goes_on = delayed_.admit(frame, verdict, home != nullptr ? home->id : 0, from.runs);
    if (goes_on || (verdict.notes & abi::capture::note::dropped) != 0) record(frame, origin, from.runs, verdict.notes);
    return goes_on;
}

bool Forwarder::release_delayed() {
    std::array<rte_mbuf*, roce::tunables::burst> buffers{};
    u32 count = 0;
    for (; count < buffers.size() && delayed_.deadline() <= engine_.now(); ++count) {
        rte_mbuf* const buffer = buffers[count] = rte_pktmbuf_alloc(fabric_.pool.get());
        if (buffer == nullptr) break;
        const diag::DelayLine::Held held = delayed_.pop();
        const FdbEntry* const home = fabric_.roce_switch.find(held.device);
        // Its sender has been unplugged, or it is longer than any RoCE frame.
        if ((home == nullptr && (held.device != 0 || port_ == nullptr)) ||
            held.frame.size() > rte_pktmbuf_tailroom(buffer))
            continue;
        const roce::Adapter* const origin = home != nullptr ? home->adapter : nullptr;
        set_size(buffer, held.frame.size());
        std::ranges::copy(held.frame, bytes_in(buffer).begin());
        if (instruments_ != nullptr) record(held.frame, origin, held.runs, held.notes);
        route(buffer, origin, nullptr);
    }
    engine_.end_receiving();
    rte_pktmbuf_free_bulk(buffers.data(), count);
    return count != 0;
}

void Forwarder::record(ConstBytes frame, const roce::Adapter* origin, const abi::Runs& sender, u32 notes) const {
    for (const auto& capture : instruments_->captures) {
        bool is_wanted = sender.within(capture->run);
        if (!is_wanted) {
            fabric_.roce_switch.route(origin, frame, [&](const FdbEntry& entry, Qpn qpn, const wire::KnownIcrc&) {
                is_wanted = is_wanted || receiving_endpoint(entry, qpn, frame).runs.within(capture->run);
            });
        }
        if (is_wanted) capture->record(id_ + 1, frame, notes);
    }
}

void Forwarder::fail_on_purpose(roce::QueuePair& qp) {
    engine_.end_receiving();
    if (qp.state() != abi::QpState::error) qp.fail({Cause::injected});
}

}  // namespace pvroce::pmd

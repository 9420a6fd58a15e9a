// The queues between cores: what waits in them, who is held back, and whether a timeout is their doing.
#include "pmd/forwarder.hpp"

namespace pvroce::pmd {
namespace {

// Frames from the uplink and from the delay line cannot be held back one QP at a time. All of them wait this long for
// a full core. After that, the others go on, and those for the full core are dropped.
constexpr std::chrono::milliseconds longest_pause{1};
// A QP whose datagram went to a full core waits this long, though its next may be for another. So only a core that
// has hung loses datagrams.
constexpr std::chrono::milliseconds longest_datagram_wait{500};

}  // namespace

void Forwarder::queue_for(u32 core, const Delivery& delivery, const FdbEntry& entry) {
    std::vector<Delivery>& waiting = outbound_[core].waiting;
    if (delivery.buffer != nullptr) {
        if (waiting.size() >= Mailbox::most_waiting) return entry.adapter->device.counters.count(Cause::core_overflow);
        rte_mbuf_refcnt_update(delivery.buffer, 1);
    }
    waiting.push_back(delivery);
    has_outbound_ = true;
}

bool Forwarder::hand_over() {
    bool moved = false;
    has_outbound_ = false;
    for (u32 core = 0; core < outbound_.size(); ++core) {
        auto& [waiting, stuck_since] = outbound_[core];
        if (waiting.empty()) continue;
        const unsigned count = fabric_.mailboxes[core].inbox.push(waiting);
        fabric_.mailboxes[core].wake();
        waiting.erase(waiting.begin(), waiting.begin() + count);
        stuck_since = waiting.empty() ? never : count != 0 ? engine_.now() : std::min(stuck_since, engine_.now());
        moved |= count != 0;
        has_outbound_ |= !waiting.empty();
    }
    return moved;
}

// Whether any core is full, and has been stuck for less than `longest`.
bool Forwarder::waits_for_core(Duration longest) const {
    return has_outbound_ && std::ranges::any_of(outbound_, [&](const Outbound& outbound) {
               return !outbound.waiting.empty() && outbound.stuck_since > engine_.now() - longest;
           });
}

bool Forwarder::is_pushed_back() const { return waits_for_core(longest_pause); }

u64 Forwarder::full_egresses() const {
    namespace egress = roce::egress;
    u64 full = port_ != nullptr && port_->is_full(id_) ? egress::bit(egress::uplink) : 0;
    if (!has_outbound_) return full;
    for (u32 core = 0; core < outbound_.size(); ++core) full |= outbound_[core].waiting.empty() ? 0 : egress::bit(core);
    return full | (waits_for_core(longest_datagram_wait) ? egress::bit(egress::datagrams) : 0);
}

roce::Backlog Forwarder::find_backlog(const roce::QueuePair& qp, bool may_ask) {
    using roce::Backlog;
    const auto verdict = [](bool waiting) { return waiting ? Backlog::waiting : Backlog::none; };
    if (qp.last_egress == roce::egress::uplink) return verdict(port_->still_holds(id_, qp.uplink_position));
    const FdbEntry* const far = fabric_.roce_switch.find(qp.attributes.address.dmac);
    const FdbEntry* const home = fabric_.roce_switch.find(qp.device().mac);
    const roce::QueuePair* const peer = far != nullptr ? far->adapter->find(Qpn{qp.attributes.dest_qpn}) : nullptr;
    if (peer == nullptr || home == nullptr) return Backlog::none;
    const u32 core = peer->core.load(std::memory_order_acquire);
    if (core == id_) return verdict(peer->owes_answers_to(qp.number));
    // Questions must leave room for ACKs.
    const std::size_t waiting = outbound_[core].waiting.size();
    if (!may_ask || waiting > roce::TxBatch::capacity) return verdict(waiting != 0);
    queue_for(core, {nullptr, {far->id, peer->number}, Delivery::Kind::backlog_query, {home->id, qp.number}}, *far);
    return Backlog::asked;
}

// `qp` is this core's, or null if it has gone.
void Forwarder::take_notice(const Delivery& delivery, roce::QueuePair* qp) {
    using enum Delivery::Kind;
    engine_.end_receiving();
    if (delivery.kind == backlog_query) {
        const bool waiting = qp != nullptr && qp->owes_answers_to(delivery.from.qpn);
        if (const FdbEntry* const home = fabric_.roce_switch.find(delivery.from.device))
            deliver({nullptr, delivery.from, waiting ? backlog_waiting : backlog_none}, *home);
    } else if (qp != nullptr) {
        delivery.kind == failure ? fail_on_purpose(*qp) : qp->on_backlog_report(delivery.kind == backlog_waiting);
    }
}

}  // namespace pvroce::pmd

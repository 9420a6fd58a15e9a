#include "pmd/core_links.hpp"

#include "emu/roce/queue_pair.hpp"

namespace pvroce::pmd {
namespace {

// Frames from the uplink and from the delay line wait this long for a full core. After that, the others go on, and
// those for the full core are dropped.
constexpr std::chrono::milliseconds longest_pause{1};
// A QP whose datagram went to a full core waits this long, though its next may be for another. So only a core that
// has hung loses datagrams.
constexpr std::chrono::milliseconds longest_datagram_wait{500};

}  // namespace

CoreLinks::CoreLinks(Fabric& fabric) : fabric_{fabric}, links_(fabric.mailboxes.size()) {
    for (Link& link : links_) link.waiting.reserve(roce::TxBatch::capacity);
}

bool CoreLinks::push(u32 core, const Mailbox::Delivery& delivery) {
    std::vector<Mailbox::Delivery>& waiting = links_[core].waiting;
    if (delivery.buffer != nullptr) {
        if (waiting.size() >= Mailbox::most_waiting) return false;
        rte_mbuf_refcnt_update(delivery.buffer, 1);
    }
    waiting.push_back(delivery);
    has_waiting_ = true;
    return true;
}

bool CoreLinks::hand_over_all(Time now) {
    bool moved = false;
    has_waiting_ = false;
    for (u32 core = 0; core < links_.size(); ++core) {
        auto& [waiting, stuck_since] = links_[core];
        if (waiting.empty()) continue;
        const unsigned count = fabric_.mailboxes[core].inbox.push(waiting);
        fabric_.mailboxes[core].wake();
        waiting.erase(waiting.begin(), waiting.begin() + count);
        stuck_since = waiting.empty() ? never : count != 0 ? now : std::min(stuck_since, now);
        moved |= count != 0;
        has_waiting_ |= !waiting.empty();
    }
    return moved;
}

// Whether any core is full, and has taken something since that time.
bool CoreLinks::has_been_stuck_only_after(Time time) const {
    return has_waiting_ && std::ranges::any_of(links_, [time](const Link& link) {
               return !link.waiting.empty() && link.stuck_since > time;
           });
}

bool CoreLinks::pushes_back(Time now) const { return has_been_stuck_only_after(now - longest_pause); }

u64 CoreLinks::full_egresses(Time now) const {
    namespace egress = roce::egress;
    if (!has_waiting_) return 0;
    u64 full = has_been_stuck_only_after(now - longest_datagram_wait) ? egress::bit(egress::datagrams) : 0;
    for (u32 core = 0; core < links_.size(); ++core) full |= links_[core].waiting.empty() ? 0 : egress::bit(core);
    return full;
}

}  // namespace pvroce::pmd

#include "client/direct/completion_queue.hpp"

#include "client/direct/receiver.hpp"
#include "client/direct/sender.hpp"

namespace pvroce::client::direct {
namespace {

// Placing messages in batches spreads the cost of claiming them.
constexpr u32 least_batch = 16;
// Each listed receiver costs every poll a little, so those that stay idle are left to the daemon, unless they are few.
constexpr std::size_t always_listed = 2;
constexpr u32 polls_between_sweeps = 4096;
constexpr std::chrono::milliseconds sweep_interval{100};

}  // namespace

void CompletionQueue::progress(u32 most) {
    for (Sender* const sender : senders_) sender->poll();
    if (kept() < most) {
        const u32 enough = std::max(most, least_batch);
        for (std::size_t turn = 0, index = first_receiver_; turn < receivers_.size() && kept() < enough; ++turn) {
            index = index < receivers_.size() ? index : 0;
            if (receivers_[index++]->poll(enough - kept())) first_receiver_ = index;
        }
    }
    if (++polls_ % polls_between_sweeps == 0 && std::max(senders_.size(), receivers_.size()) > always_listed)
        unlist_idle();
}

void CompletionQueue::unlist_idle() {
    const Time now = (senders_.empty() ? receivers_[0]->host() : senders_[0]->host()).now();
    if (now < next_sweep_) return;
    next_sweep_ = now + sweep_interval;
    std::erase_if(senders_, [](Sender* sender) { return sender->unlist_if_idle(); });
    std::erase_if(receivers_, [](Receiver* receiver) { return receiver->unlist_if_idle(); });
}

void CompletionQueue::request_notification(bool solicited_only) {
    arm->fetch_or(solicited_only ? abi::cq_arm::solicited : abi::cq_arm::any);
    if (!solicited_only) may_sleep_ = true;
    // The program polls next. The daemon publishes and then reads the arm word, so one of the two must see the other.
    // Without the fence, a CPU other than x86 may read the ring's index before this store is visible.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (listed_in_ != fork_generation) return;
    // The program may sleep now, so the daemon has to finish what is under way.
    for (Sender* const sender : senders_) sender->stop_polling();
    for (Receiver* const receiver : receivers_) receiver->stop_polling(armed());
}

void CompletionQueue::discard_entries_of(u32 qp_handle) {
    // The survivors close up towards the tail, which frees the slots at once.
    u32 survivor = ring.refresh_tail();
    for (u32 at = survivor; at != ring.head;) {
        const auto entry = load<abi::Cqe>(ring.slot(--at));
        if (entry.qp != qp_handle) store(ring.slot(--survivor), entry);
    }
    ring.head = survivor;
    ring.publish_head();
    if (listed_in_ != fork_generation) return;
    const auto unpolled = kept_.begin() + static_cast<std::ptrdiff_t>(first_kept_);
    kept_.erase(std::remove_if(unpolled, kept_.end(), [=](const abi::Cqe& entry) { return entry.qp == qp_handle; }),
                kept_.end());
    show_kept();
}

// The daemon's entries are older than the one that is about to be added.
void CompletionQueue::keep_ring() {
    while (ring.head != ring.tail) kept_.push_back(load<abi::Cqe>(ring.slot(ring.head++)));
    ring.publish_head();
}

void CompletionQueue::forget_polled() {
    if (first_kept_ == kept_.size()) {
        kept_.clear();
        first_kept_ = 0;
    } else if (first_kept_ >= std::max<std::size_t>(kept(), 256)) {
        kept_.erase(kept_.begin(), kept_.begin() + static_cast<std::ptrdiff_t>(std::exchange(first_kept_, 0)));
    }
    show_kept();
}

void CompletionQueue::list(Sender& sender) {
    listed_in_ = fork_generation;
    if (!std::exchange(sender.is_listed, true)) senders_.push_back(&sender);
}

void CompletionQueue::list(Receiver& receiver) {
    listed_in_ = fork_generation;
    if (!std::exchange(receiver.is_listed, true)) receivers_.push_back(&receiver);
}

void CompletionQueue::remove(Sender& sender) {
    const std::lock_guard guard{lock};
    std::erase(senders_, &sender);
}

void CompletionQueue::remove(Receiver& receiver) {
    const std::lock_guard guard{lock};
    if (std::erase(receivers_, &receiver) != 0) receiver.stop_polling(abi::cq_arm::any);
}

void CompletionQueue::remove_all() {
    if (listed_in_ != fork_generation) return;
    senders_.clear();
    receivers_.clear();
}

void CompletionQueue::disown() {
    std::construct_at(&senders_);
    std::construct_at(&receivers_);
    std::construct_at(&kept_);
}

}  // namespace pvroce::client::direct

// A mutex that a poll core never waits for. If another thread holds it, the core puts its item on a list, and the
// holder consumes the list as it unlocks (flat combining).
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

namespace pvroce {

template <class Item>
class CombiningMutex {
public:
    // `consume` runs with the mutex held, and gets each thread's items in their order.
    explicit CombiningMutex(std::function<void(const Item&)> consume) : consume_{std::move(consume)} {}
    CombiningMutex(const CombiningMutex&) = delete;
    CombiningMutex& operator=(const CombiningMutex&) = delete;

    void submit(const Item& item) {
        if (mutex_.try_lock()) {
            consume_left();
            consume_(item);
            return unlock();
        }
        Node* const node = new Node{item, left_.load()};
        while (!left_.compare_exchange_weak(node->next, node)) {
        }
        look_for_left();
    }

    // On return, all that was submitted before the call has been consumed.
    void lock() {
        mutex_.lock();
        consume_left();
    }

    void unlock() {
        mutex_.unlock();
        look_for_left();
    }

private:
    struct Node {
        Item item;
        Node* next;
    };

    // One thread leaves an item and then tries the mutex, and the other frees the mutex and then looks for items. With
    // the fence, one of the two sees the other.
    void look_for_left() {
        for (;;) {
            std::atomic_thread_fence(std::memory_order_seq_cst);
            if (left_.load() == nullptr || !mutex_.try_lock()) return;
            consume_left();
            mutex_.unlock();
        }
    }

    void consume_left() {
        if (left_.load() == nullptr) return;
        Node* oldest = nullptr;
        for (Node* node = left_.exchange(nullptr); node != nullptr;) {
            Node* const older = std::exchange(node->next, oldest);
            oldest = std::exchange(node, older);
        }
        while (oldest != nullptr) {
            const std::unique_ptr<Node> node{std::exchange(oldest, oldest->next)};
            consume_(node->item);
        }
    }

    std::function<void(const Item&)> consume_;
    std::mutex mutex_;
    // Newest first.
    std::atomic<Node*> left_{nullptr};
};

}  // namespace pvroce

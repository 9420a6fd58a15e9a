// A typed, owned rte_ring with many producers and one consumer.
#pragma once

#include <rte_ring.h>

#include <bit>
#include <cstdlib>
#include <memory>
#include <span>

namespace pvroce::pmd {

template <class T>
class Ring {
public:
    static constexpr unsigned item_size = sizeof(T);  // NOLINT(bugprone-sizeof-expression): items may be pointers.
    static constexpr unsigned pointers_per_item = std::bit_ceil((item_size + sizeof(void*) - 1) / sizeof(void*));
    static_assert(std::is_trivially_copyable_v<T> && item_size % 4 == 0);

    // `count` is a power of two. The ring holds one less. Its memory is sized as for pointers, because DPDK 24.11
    // declares rte_ring_get_memsize_elem() without C linkage.
    explicit Ring(unsigned count)
        : ring_{static_cast<rte_ring*>(
              std::aligned_alloc(alignof(rte_ring), rte_ring_get_memsize(count * pointers_per_item)))} {
        if (!ring_) throw std::bad_alloc{};
        rte_ring_init(ring_.get(), "pvroce", count, RING_F_SC_DEQ);
    }

    // Both give how many they moved.
    unsigned push(std::span<const T> items) {
        return rte_ring_mp_enqueue_burst_elem(ring_.get(), items.data(), item_size, static_cast<unsigned>(items.size()),
                                              nullptr);
    }
    unsigned pop(std::span<T> items) {
        return rte_ring_sc_dequeue_burst_elem(ring_.get(), items.data(), item_size, static_cast<unsigned>(items.size()),
                                              nullptr);
    }

    // rte_ring_count() reads the indices with plain loads, which is a data race.
    [[nodiscard]] unsigned size() const {
        const unsigned taken = __atomic_load_n(&ring_->cons.tail, __ATOMIC_ACQUIRE);
        return __atomic_load_n(&ring_->prod.tail, __ATOMIC_RELAXED) - taken;
    }
    // Counts of all the items that there have been, which wrap.
    [[nodiscard]] unsigned pushed() const { return __atomic_load_n(&ring_->prod.tail, __ATOMIC_RELAXED); }
    [[nodiscard]] unsigned popped() const { return __atomic_load_n(&ring_->cons.tail, __ATOMIC_RELAXED); }
    [[nodiscard]] bool empty() const { return size() == 0; }

private:
    struct Free {
        void operator()(rte_ring* ring) const { std::free(ring); }
    };

    std::unique_ptr<rte_ring, Free> ring_;
};

}  // namespace pvroce::pmd

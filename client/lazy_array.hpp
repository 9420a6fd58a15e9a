// A large array of zeros that takes memory, and address space, only for the parts that have been written. A sparse
// mapping would not do, because mlockall() fills it and `ulimit -v` counts it.
#pragma once

#include <array>
#include <atomic>
#include <new>

#include "emu/base/types.hpp"

namespace pvroce::client {

// Any thread may use it, and nothing takes a lock. It has no destructor, so that a global one outlasts every thread.
template <class T, u32 Size>
class LazyArray {
public:
    // Null if make() has not been called for this index or one near it.
    [[nodiscard]] T* find(u32 index) const {
        Part* const part = index < Size ? parts_[index / part_size].load(std::memory_order_acquire) : nullptr;
        return part != nullptr ? &(*part)[index % part_size] : nullptr;
    }

    // Null if the index is too large, or there is no memory.
    T* make(u32 index) {
        if (index < Size && find(index) == nullptr) {
            Part* const fresh = new (std::nothrow) Part{};
            Part* none = nullptr;
            if (!parts_[index / part_size].compare_exchange_strong(none, fresh)) delete fresh;
        }
        return find(index);
    }

    void clear() {
        for (std::atomic<Part*>& part : parts_) delete part.exchange(nullptr);
    }

private:
    static constexpr u32 part_size = 1024;
    using Part = std::array<T, part_size>;

    std::array<std::atomic<Part*>, divide_up(Size, part_size)> parts_{};
};

}  // namespace pvroce::client

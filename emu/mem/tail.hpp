// How the end of a WRITE is stored.
#pragma once

#include <algorithm>
#include <atomic>

#include "emu/base/bytes.hpp"

namespace pvroce::mem {

// Programs poll the end of a WRITE, and memcpy() stores bytes in any order and in any grouping. So a WRITE's tail is
// stored apart, and last, a word at a time. The tail is the last aligned 8 bytes and whatever follows them.
inline constexpr u32 longest_tail = 2 * sizeof(u64) - 1;
constexpr u64 tail_size(u64 address, u64 size) { return std::min(size, sizeof(u64) + (address + size) % sizeof(u64)); }

// The largest aligned word that starts at `address` and has at most `size` bytes.
constexpr u64 word_size(u64 address, u64 size) {
    return std::min(std::bit_floor(size), u64{1} << std::countr_zero(address | sizeof(u64)));
}

// NOLINTNEXTLINE(readability-non-const-parameter): the word is written.
inline void store_word(u8* to, const u8* from, u64 size) {
    const auto store_as = [=]<class Word>(Word /*kind*/) {
        std::atomic_ref{*reinterpret_cast<Word*>(to)}.store(load<Word>(from), std::memory_order_release);
    };
    if (size == sizeof(u64)) return store_as(u64{});
    if (size == sizeof(u32)) return store_as(u32{});
    size == sizeof(u16) ? store_as(u16{}) : store_as(u8{});
}

inline void copy_tail_last(u8* to, ConstBytes from) {
    // A program may take any byte of this WRITE as a sign that earlier ones have landed.
    std::atomic_thread_fence(std::memory_order_release);
    const auto address = reinterpret_cast<u64>(to);
    u64 done = from.size() - tail_size(address, from.size());
    if (done != 0) copy_short(to, from.data(), done);
    if (done + sizeof(u64) == from.size() && (address + done) % sizeof(u64) == 0) [[likely]]
        return store_word(to + done, &from[done], sizeof(u64));
    while (done != from.size()) {
        const u64 size = word_size(address + done, from.size() - done);
        store_word(to + done, &from[done], size);
        done += size;
    }
}

}  // namespace pvroce::mem

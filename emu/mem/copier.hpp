// Moves bytes between packets and client memory. Mapped memory is copied at once; the rest is gathered
// into one system call for a burst.
#pragma once

#include <vector>

#include "emu/base/spin_lock.hpp"
#include "emu/mem/layout.hpp"

namespace pvroce::mem {

struct AtomicOperation {
    bool is_swap;
    u64 operand;
    u64 compare;
};

// The kernel copies an atomic's word out and back, so all atomics that could be on that word have to take turns.
// Every mapping of a word has it at the same offset in its page.
class AtomicLocks {
public:
    SpinLock& of(u64 address) { return locks_[address % page_size / sizeof(u64)]; }

private:
    std::array<SpinLock, page_size / sizeof(u64)> locks_;
};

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

class Copier {
public:
    // These return false when they know that the memory is gone. The packet's bytes must stay put until finish().
    // `copy` stands in for memcpy() where the memory is mapped.
    template <class Copy>
    [[nodiscard]] bool read(MrCursor from, Bytes to, Copy copy) {
        return each_piece(from, to.data(), to.size(), Direction::from_client,
                          [copy](u8* client, u8* packet, u64 size) { copy(packet, client, size); });
    }

    [[nodiscard]] bool write(MrCursor to, ConstBytes from) {
        return each_piece(to, const_cast<u8*>(from.data()), from.size(), Direction::to_client,
                          [](u8* client, u8* packet, u64 size) { copy_short(client, packet, size); });
    }

    [[nodiscard]] bool write_tail_last(MrCursor to, ConstBytes from);

    // Gives the original value.
    [[nodiscard]] std::optional<u64> atomic(MrCursor place, const AtomicOperation& operation, AtomicLocks& locks);

    // Counts this core among a region's users until its copies are over. The caller holds the region's lock.
    void hold(std::atomic<u32>& users) {
        if (!held_.empty() && held_.back() == &users) return;
        users.fetch_add(1, std::memory_order_relaxed);
        held_.push_back(&users);
    }

    [[nodiscard]] bool idle() const { return process_ == nullptr && !failed_; }
    [[nodiscard]] bool has_failed() const { return failed_; }
    // The bytes that have been deferred since the last finish(), and how many of them came before the last failure.
    [[nodiscard]] u64 deferred() const { return deferred_; }
    [[nodiscard]] u64 copied_before_failure() const { return copied_before_failure_; }

    // Carries out what was deferred, and returns whether everything since the last finish() worked.
    [[nodiscard]] bool drain() {
        if (process_ != nullptr) flush();
        for (std::atomic<u32>* const users : held_) users->fetch_sub(1, std::memory_order_release);
        held_.clear();
        return !failed_;
    }

    // As drain(), and it starts afresh.
    [[nodiscard]] bool finish() {
        const bool worked = drain();
        failed_ = false;
        deferred_ = 0;
        return worked;
    }

private:
    static constexpr std::size_t capacity = 256;

    template <class Copy>
    bool each_piece(MrCursor place, u8* packet, u64 size, Direction direction, Copy copy) {
        while (size != 0) {
            const Extent piece = place.layout->locate(place.position, size);
            if (piece.data != nullptr) {
                // Writes land in the order that they were made.
                if (process_ != nullptr && direction_ == Direction::to_client) flush();
                if (failed_) return false;
                copy(piece.data, packet, piece.length);
            } else if (piece.length != 0) {
                defer(place, {packet, piece.length}, direction);
            } else {
                return false;
            }
            place.position += piece.length;
            packet += piece.length;
            size -= piece.length;
        }
        return true;
    }

    void defer(MrCursor place, Bytes packet, Direction direction);
    void flush();
    // Copies one word at once, apart from what is deferred.
    [[nodiscard]] static bool copy_word(MrCursor place, u64& word, Direction direction);

    const ProcessMemory* process_ = nullptr;
    Direction direction_ = Direction::from_client;
    bool failed_ = false;
    u64 deferred_ = 0;
    u64 copied_before_failure_ = 0;
    std::vector<std::atomic<u32>*> held_;
    // Of the lists below.
    u64 size_ = 0;
    std::size_t local_count_ = 1;
    std::size_t remote_count_ = 1;
    std::array<iovec, capacity> local_{};
    std::array<iovec, capacity> remote_{};
};

}  // namespace pvroce::mem

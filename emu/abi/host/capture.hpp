// The memory through which the daemon hands captured frames to `pvroce`.
//
// Each poll core, and the control thread, has a lane: a ring of bytes in which every frame follows a Record.
#pragma once

#include <algorithm>
#include <atomic>

#include "emu/base/bytes.hpp"

namespace pvroce::abi::capture {

// What faults did to a frame.
namespace note {
inline constexpr u32 dropped = 1U << 0;
inline constexpr u32 delayed = 1U << 1;
inline constexpr u32 duplicated = 1U << 2;
inline constexpr u32 corrupted = 1U << 3;
inline constexpr u32 marked = 1U << 4;
}  // namespace note

struct Record {
    // Of the monotonic clock.
    std::int64_t nanoseconds;
    u32 size;
    u32 notes;
};
static_assert(sizeof(Record) == 16);

class Lane {
public:
    static constexpr u64 capacity = u64{64} << 20;

    // For the daemon. The reader can write here too, and so can lose its own frames, but nothing worse.
    void write(const Record& record, ConstBytes frame) {
        const u64 position = written_.load(std::memory_order_relaxed);
        const u64 end = position + sizeof record + frame.size();
        if (end - read_.load(std::memory_order_acquire) > capacity) {
            skipped.fetch_add(1, std::memory_order_relaxed);
            return;
        }
        copy_in(position, bytes_of(record));
        copy_in(position + sizeof record, frame);
        written_.store(end, std::memory_order_release);
    }

    // For the reader.
    [[nodiscard]] std::optional<Record> peek() const {
        if (read_ == written_) return std::nullopt;
        Record record{};
        copy_out(read_, writable_bytes_of(record));
        return record;
    }

    // `frame` has the size that peek() gave.
    void take(Bytes frame) {
        copy_out(read_ + sizeof(Record), frame);
        read_ += sizeof(Record) + frame.size();
    }

    alignas(64) std::atomic<u64> skipped;

private:
    void copy_in(u64 position, ConstBytes from) {
        const u64 before_wrap = std::min(from.size(), capacity - position % capacity);
        std::ranges::copy(from.first(before_wrap), &bytes_[position % capacity]);
        std::ranges::copy(from.subspan(before_wrap), bytes_.data());
    }

    void copy_out(u64 position, Bytes to) const {
        const u64 before_wrap = std::min(to.size(), capacity - position % capacity);
        std::copy_n(&bytes_[position % capacity], before_wrap, to.begin());
        std::copy_n(bytes_.data(), to.size() - before_wrap, to.subspan(before_wrap).begin());
    }

    std::atomic<u64> written_;
    alignas(64) std::atomic<u64> read_;
    alignas(64) std::array<u8, capacity> bytes_;
};

}  // namespace pvroce::abi::capture

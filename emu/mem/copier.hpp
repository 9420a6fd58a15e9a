// Moves bytes between packets and client memory. Mapped memory is copied at once; the rest is gathered
// into one system call for a burst.
#pragma once

#include "emu/mem/layout.hpp"

namespace pvroce::mem {

struct AtomicOperation {
    bool is_swap;
    u64 operand;
    u64 compare;
};

// Programs poll the last byte of a message, and memcpy() stores in no particular order. `from` is not empty.
inline void copy_last_byte_last(u8* to, ConstBytes from) {
    copy_short(to, from.data(), from.size() - 1);
    std::atomic_ref{to[from.size() - 1]}.store(from.back(), std::memory_order_release);
}

class Copier {
public:
    // These return false when they know that the memory is gone. The packet's bytes must stay put until finish().
    // `copy` stands in for memcpy() where the memory is mapped.
    template <class Copy>
    [[nodiscard]] bool read(Place from, Bytes to, Copy copy) {
        return each_piece(from, to.data(), to.size(), Direction::from_client,
                          [copy](u8* client, u8* packet, u64 size) { copy(packet, client, size); });
    }

    [[nodiscard]] bool write(Place to, ConstBytes from) {
        return each_piece(to, const_cast<u8*>(from.data()), from.size(), Direction::to_client,
                          [](u8* client, u8* packet, u64 size) { copy_short(client, packet, size); });
    }

    [[nodiscard]] bool write_last_byte_last(Place to, ConstBytes from) {
        if (from.empty()) return true;
        const u64 most = from.size() - 1;
        if (const Piece piece = to.layout->locate(to.position, from.size());
            piece.data != nullptr && piece.length > most && idle()) {
            copy_last_byte_last(piece.data, from);
            return true;
        }
        if (!write(to, from.first(most))) return false;
        std::atomic_thread_fence(std::memory_order_release);
        return write(to + most, from.subspan(most));
    }

    // Gives the original value.
    [[nodiscard]] std::optional<u64> atomic(Place place, const AtomicOperation& operation);

    [[nodiscard]] bool idle() const { return process_ == nullptr && !failed_; }

    // Carries out what was deferred, and returns whether everything since the last call worked.
    [[nodiscard]] bool finish() {
        if (process_ != nullptr) flush();
        return !std::exchange(failed_, false);
    }

private:
    static constexpr std::size_t capacity = 256;

    template <class Copy>
    bool each_piece(Place place, u8* packet, u64 size, Direction direction, Copy copy) {
        while (size != 0) {
            const Piece piece = place.layout->locate(place.position, size);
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

    void defer(Place place, Bytes packet, Direction direction);
    void flush();

    const ProcessMemory* process_ = nullptr;
    Direction direction_ = Direction::from_client;
    bool failed_ = false;
    u64 size_ = 0;
    std::size_t local_count_ = 1;
    std::size_t remote_count_ = 1;
    std::array<iovec, capacity> local_{};
    std::array<iovec, capacity> remote_{};
};

}  // namespace pvroce::mem

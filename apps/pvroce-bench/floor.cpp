#include "apps/pvroce-bench/floor.hpp"

#include <isa-l/crc.h>
#include <sys/uio.h>

#include <stdexcept>

#include "emu/base/mapping.hpp"
#include "emu/wire/ethernet.hpp"

namespace pvroce::apps {
namespace {

[[gnu::always_inline]] inline void check_crc_twice(const u8* packet, u64 size) {
    const u32 sent = crc32_gzip_refl(0, packet, size);
    if (crc32_gzip_refl(0, packet, size) != sent) throw std::logic_error{"the CRC changed"};
}

// `move` copies the message at the position that it is given.
template <class Move>
double rate_of(u64 memory, u32 message_size, u32 mtu, Duration duration, Move move) {
    // Enough messages between two readings of the clock to make its cost negligible.
    const u64 batch = 256 / divide_up(message_size, mtu) + 1;
    const Time start = Clock::now();
    for (u64 messages = batch, position = 0;; messages += batch) {
        for (u64 i = 0; i < batch; ++i, position += message_size) {
            if (position + message_size > memory) position = 0;
            move(position);
        }
        const std::chrono::duration<double> elapsed = Clock::now() - start;
        if (elapsed >= duration) return static_cast<double>(messages) / elapsed.count();
    }
}

}  // namespace

double measure_floor(ConstBytes from, Bytes to, u32 message_size, u32 mtu, Duration duration) {
    alignas(64) std::array<u8, wire::largest_path_mtu> packet{};
    return rate_of(from.size(), message_size, mtu, duration, [&](u64 position) {
        for (const u64 end = position + message_size; position < end; position += mtu) {
            const u64 size = std::min<u64>(mtu, end - position);
            std::memcpy(packet.data(), &from[position], size);
            check_crc_twice(packet.data(), size);
            std::memcpy(&to[position], packet.data(), size);
        }
    });
}

double measure_copy_floor(ConstBytes from, Bytes to, u32 message_size, u32 mtu, Duration duration) {
    const SparseArray<u8> packets{message_size};
    const iovec local{&packets[0], message_size};
    const pid_t self = getpid();
    return rate_of(from.size(), message_size, mtu, duration, [&](u64 position) {
        const iovec source{const_cast<u8*>(&from[position]), message_size};
        const iovec destination{&to[position], message_size};
        const bool read = process_vm_readv(self, &local, 1, &source, 1, 0) == message_size;
        for (u64 at = 0; at < message_size; at += mtu)
            check_crc_twice(&packets[at], std::min<u64>(mtu, message_size - at));
        if (!read || process_vm_writev(self, &local, 1, &destination, 1, 0) != message_size)
            throw std::system_error{errno, std::generic_category(), "the copy floor"};
    });
}

}  // namespace pvroce::apps

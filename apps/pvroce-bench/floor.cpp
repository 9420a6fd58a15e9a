#include "apps/pvroce-bench/floor.hpp"

#include <isa-l/crc.h>
#include <sys/uio.h>

#include <stdexcept>

#include "emu/base/mapping.hpp"
#include "emu/wire/ethernet.hpp"
#include "emu/wire/icrc.hpp"
#include "emu/wire/opcode.hpp"

namespace pvroce::apps {
namespace {

// Our CRC takes whole packets, so each payload has this much room before it. It keeps the payload aligned.
constexpr u32 headroom = 64;

[[gnu::always_inline]] inline void require_same(u32 sent, u32 received) {
    if (sent != received) throw std::logic_error{"the CRC changed"};
}

void check_twice_by_isal(const u8* payload, u32 size) {
    require_same(crc32_gzip_refl(0, payload, size), crc32_gzip_refl(0, payload, size));
}

void check_twice_by_ours(const u8* payload, u32 size) {
    const ConstBytes packet{payload - headroom, headroom + size};
    require_same(wire::icrc(packet), wire::icrc(packet));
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

// `send` copies a payload into its packet, and sums it twice.
template <class Send>
double rate_through(u8* payload, ConstBytes from, Bytes to, u32 message_size, u32 mtu, Duration duration, Send send) {
    return rate_of(from.size(), message_size, mtu, duration, [&](u64 position) {
        for (const u64 end = position + message_size; position < end; position += mtu) {
            const auto size = static_cast<u32>(std::min<u64>(mtu, end - position));
            send(&from[position], size);
            std::memcpy(&to[position], payload, size);
        }
    });
}

}  // namespace

double measure_floor(ConstBytes from, Bytes to, u32 message_size, u32 mtu, Duration duration) {
    constexpr u32 headers = wire::ipv4_size + wire::udp_size + wire::bth_size;
    alignas(64) std::array<u8, headroom + wire::largest_frame> frame{};
    u8* const payload = &frame[headroom];
    u8* const packet = payload - headers;
    // The IP version.
    packet[0] = 0x45;
    const auto by_isal = [payload](const u8* source, u32 size) {
        std::memcpy(payload, source, size);
        check_twice_by_isal(payload, size);
    };
    const auto by_ours = [payload, packet](const u8* source, u32 size) {
        const u32 share = wire::crc_path.copy(payload, source, size, size);
        require_same(wire::crc_path.finish(packet, headers + size, headers, share),
                     wire::icrc({packet, headers + size}));
    };
    return std::max(rate_through(payload, from, to, message_size, mtu, duration / 2, by_isal),
                    rate_through(payload, from, to, message_size, mtu, duration / 2, by_ours));
}

double measure_copy_floor(ConstBytes from, Bytes to, u32 message_size, u32 mtu, Duration duration) {
    const SparseArray<u8> packets{headroom + message_size};
    const iovec local{&packets[headroom], message_size};
    const pid_t self = getpid();
    const auto rate_with = [&](auto check_twice) {
        return rate_of(from.size(), message_size, mtu, duration / 2, [&](u64 position) {
            const iovec source{const_cast<u8*>(&from[position]), message_size};
            const iovec destination{&to[position], message_size};
            const bool read = process_vm_readv(self, &local, 1, &source, 1, 0) == message_size;
            for (u32 at = 0; at < message_size; at += mtu)
                check_twice(&packets[headroom + at], std::min(mtu, message_size - at));
            if (!read || process_vm_writev(self, &local, 1, &destination, 1, 0) != message_size)
                throw std::system_error{errno, std::generic_category(), "the copy floor"};
        });
    };
    return std::max(rate_with(check_twice_by_isal), rate_with(check_twice_by_ours));
}

double measure_memcpy(ConstBytes from, Bytes to, u32 message_size, Duration duration) {
    return rate_of(from.size(), message_size, wire::largest_path_mtu, duration,
                   [&](u64 position) { std::memcpy(&to[position], &from[position], message_size); });
}

}  // namespace pvroce::apps

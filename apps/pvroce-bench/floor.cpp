#include "apps/pvroce-bench/floor.hpp"

#include <isa-l/crc.h>

#include <stdexcept>

#include "emu/wire/ethernet.hpp"

namespace pvroce::apps {

double measure_floor(ConstBytes from, Bytes to, u32 message_size, u32 mtu, Duration duration) {
    // Enough between two looks at the clock that they cost nothing.
    const u64 batch = 256 / divide_up(message_size, mtu) + 1;
    alignas(64) std::array<u8, wire::largest_path_mtu> packet{};
    const Time start = Clock::now();
    for (u64 messages = batch, position = 0;; messages += batch) {
        for (u64 i = 0; i < batch; ++i) {
            if (position + message_size > from.size()) position = 0;
            for (const u64 end = position + message_size; position < end;) {
                const u64 size = std::min<u64>(mtu, end - position);
                std::memcpy(packet.data(), &from[position], size);
                const u32 sent = crc32_gzip_refl(0, packet.data(), size);
                if (crc32_gzip_refl(0, packet.data(), size) != sent) throw std::logic_error{"the CRC changed"};
                std::memcpy(&to[position], packet.data(), size);
                position += size;
            }
        }
        const std::chrono::duration<double> elapsed = Clock::now() - start;
        if (elapsed >= duration) return static_cast<double>(messages) / elapsed.count();
    }
}

}  // namespace pvroce::apps

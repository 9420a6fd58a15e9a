// The invariant CRC that ends every RoCEv2 packet.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "emu/base/bytes.hpp"

namespace pvroce::wire {

// A CRC is a sum over its bytes, each weighed by its distance from the end. So a payload's share can be taken as it
// is copied in, in any number of pieces.
struct CrcPath {
    std::string_view name;
    // Gives the share of `size` bytes that start `distance` before the ICRC, at most a largest frame.
    u32 (*copy)(u8* to, const u8* from, u32 size, u32 distance);
    // The packet runs from the IP header to just before the ICRC. Its first `open` bytes hold at least the BTH, and
    // `share` is that of all the rest.
    u32 (*finish)(const u8* packet, u32 size, u32 open, u32 share);
    // The ICRCs of at most a batch of whole packets. They have one size, at most a largest frame.
    void (*finish_alike)(std::span<const u8* const> packets, u32 size, u32* icrcs);
};

// Those that this CPU can run, fastest first.
std::vector<CrcPath> crc_paths();
extern const CrcPath crc_path;

inline u32 icrc(ConstBytes packet) {
    const auto size = static_cast<u32>(packet.size());
    return crc_path.finish(packet.data(), size, size, 0);
}

// Linux 6.12's Soft-RoCE sends and expects another ICRC on a FLUSH: it continues the standard one over the transport
// headers again, with no field masked. `transport` runs from the BTH to just before the ICRC. Gives nothing unless
// that is a FLUSH.
std::optional<u32> soft_roce_flush_icrc(ConstBytes transport, u32 standard);

struct KnownIcrc {
    ConstBytes packet;
    u32 value = 0;
};

// Alone, a short packet's ICRC is mostly a wait for one multiplication after another. Those of a batch overlap.
class IcrcBatch {
public:
    static constexpr u32 capacity = 32;

    // Takes the leading items whose packets are short and of one size, which may be none.
    template <class Item, class PacketOf>
    IcrcBatch(std::span<Item> items, PacketOf packet_of) : packet_size_{packet_of(items.front()).size()} {
        constexpr u32 longest = 320;
        if (packet_size_ > longest) return;
        u32 count = 0;
        for (const Item& item : items.first(std::min<std::size_t>(items.size(), capacity))) {
            const ConstBytes packet = packet_of(item);
            if (packet.size() != packet_size_) break;
            packets_[count++] = packet.data();
        }
        count_ = count;
        crc_path.finish_alike({packets_.data(), count}, static_cast<u32>(packet_size_), icrcs_.data());
    }

    [[nodiscard]] u32 size() const { return count_; }
    KnownIcrc operator[](u32 index) const { return {{packets_[index], packet_size_}, icrcs_[index]}; }

private:
    std::size_t packet_size_;
    u32 count_ = 0;
    std::array<const u8*, capacity> packets_;
    std::array<u32, capacity> icrcs_;
};

}  // namespace pvroce::wire

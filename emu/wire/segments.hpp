// Several RoCE packets as the segments of one long UDP datagram, which is how a kernel moves them fastest.
#pragma once

#include "emu/base/cause.hpp"
#include "emu/wire/builder.hpp"

namespace pvroce::wire {

// Every kernel that has UDP segmentation takes this many. Their IPv4 ids count from 0.
inline constexpr u32 most_segments = 64;
// The UDP payload of the longest IPv4 datagram, less room for the other headers that a kernel counts.
inline constexpr u32 longest_datagram = 65'400;

// Where the headers of a RoCE frame are. It has no IP options.
struct FrameLayout {
    explicit FrameLayout(const u8* frame) : FrameLayout{link_header_of(frame)} {}
    explicit FrameLayout(const LinkHeader& link)
        : is_ipv4{link.ether_type == ether_type_ipv4},
          ip{link.size},
          udp{ip + (is_ipv4 ? ipv4_size : ipv6_size)},
          bth{udp + udp_size} {}

    [[nodiscard]] Gid source(const u8* frame) const {
        return is_ipv4 ? Gid::from_ipv4(frame + ip + 12) : load<Gid>(frame + ip + 8);
    }
    [[nodiscard]] Gid dest(const u8* frame) const {
        return is_ipv4 ? Gid::from_ipv4(frame + ip + 16) : load<Gid>(frame + ip + 24);
    }
    // Writes the lengths, and the IPv4 checksum, for a UDP payload of that size.
    void set_lengths(u8* frame, u32 payload_size) const;

    bool is_ipv4;
    u32 ip;
    u32 udp;
    u32 bth;
};

// Takes as many of the leading frames as can be the segments of one datagram, which is at least one, and gives their
// count. Each gets the IPv4 id that the kernel will give it. The frames were built by this daemon.
u32 join_segments(std::span<const Bytes> frames);

// Makes a frame of each segment of a received datagram, and checks its ICRC.
class SegmentSplitter {
public:
    // `headers` run from Ethernet to UDP. `payload` stays put until the last segment has been taken. With
    // `has_any_id`, a sender may have chosen any IPv4 id. Otherwise it is the one that follows from the headers, or
    // one below most_segments.
    void start(ConstBytes headers, ConstBytes payload, u32 segment_size, bool has_any_id);
    [[nodiscard]] bool is_done() const { return rest_.empty(); }

    // Takes the next segment, and gives the cause if it is bad. `buffer` has room for buffer_size bytes. `frame` is set
    // unless the segment is malformed.
    Cause next(u8* buffer, Bytes& frame);

private:
    bool find_id(Bytes packet, u32 computed);

    std::array<u8, longest_headers> headers_{};
    FrameLayout layout_{LinkHeader{}};
    ConstBytes rest_;
    u32 segment_size_ = 0;
    bool has_any_id_ = false;
    u16 likely_id_ = 0;
};

}  // namespace pvroce::wire

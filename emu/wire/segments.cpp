#include "emu/wire/segments.hpp"

#include <algorithm>

#include "emu/wire/ipv4_id.hpp"

namespace pvroce::wire {
namespace {

// Whether two frames' headers differ only in lengths, checksums and the IPv4 id.
bool are_of_one_flow(const FrameLayout& layout, const u8* one, const u8* other) {
    const auto agree = [=](u32 from, u32 to) { return std::memcmp(one + from, other + from, to - from) == 0; };
    const u32 ip = layout.ip;
    if (!layout.is_ipv4) return agree(0, ip + 4) && agree(ip + 6, layout.udp + 4);
    return agree(0, ip + 2) && load<u32>(one + ip + 6) == load<u32>(other + ip + 6) && agree(ip + 12, layout.udp + 4);
}

// A FLUSH may have Soft-RoCE's ICRC, which renumber() would spoil.
bool is_flush(const u8* bth) { return *bth == opcode(Service::rc, Operation::flush); }

}  // namespace

void FrameLayout::set_lengths(u8* frame, u32 payload_size) const {
    const auto udp_length = static_cast<u16>(udp_size + payload_size);
    store_big<u16>(frame + udp + 4, udp_length);
    store_big<u16>(frame + ip + (is_ipv4 ? 2 : 4), is_ipv4 ? udp_length + ipv4_size : udp_length);
    if (is_ipv4) set_ipv4_checksum(frame + ip);
}

u32 join_segments(std::span<const Bytes> frames) {
    const Bytes first = frames[0];
    const FrameLayout layout{first.data()};
    // Another core may be reading a multicast frame, so that keeps its id.
    const u32 most = destination_mac(first.data()).is_group()
                         ? 1
                         : std::min<u32>({static_cast<u32>(frames.size()), most_segments,
                                          longest_datagram / static_cast<u32>(first.size() - layout.bth)});
    u32 count = 1;
    // Only the last segment may be shorter.
    for (; count < most && frames[count - 1].size() == first.size(); ++count) {
        const Bytes next = frames[count];
        if (next.size() > first.size() || next.size() <= layout.bth ||
            !are_of_one_flow(layout, first.data(), next.data()) || is_flush(&next[layout.bth])) {
            break;
        }
    }
    for (u32 index = 0; layout.is_ipv4 && index < count; ++index)
        renumber(frames[index].subspan(layout.ip), static_cast<u16>(index));
    return count;
}

void SegmentSplitter::start(ConstBytes headers, ConstBytes payload, u32 segment_size, bool has_any_id) {
    std::ranges::copy(headers, headers_.begin());
    layout_ = FrameLayout{headers_.data()};
    rest_ = payload;
    segment_size_ = segment_size != 0 ? segment_size : static_cast<u32>(payload.size());
    has_any_id_ = has_any_id;
    likely_id_ = load_big<u16>(&headers_[layout_.ip + 4]);
}

Cause SegmentSplitter::next(u8* buffer, Bytes& frame) {
    const ConstBytes segment = rest_.first(std::min<std::size_t>(rest_.size(), segment_size_));
    rest_ = rest_.subspan(segment.size());
    const auto size = static_cast<u32>(segment.size());
    const OpcodeInfo info = opcodes[segment[0]];
    if (info.kind == Kind::invalid || size < info.header_size + icrc_size || size % 4 != 0 ||
        size > largest_frame - headers_.size()) {
        return Cause::malformed_frame;
    }

    // The payload starts on a cache line, and is summed as it is copied.
    const u32 payload_offset = layout_.bth + info.header_size;
    u8* const start = buffer + (0 - reinterpret_cast<std::uintptr_t>(buffer) - payload_offset) % cache_line;
    frame = {start, layout_.bth + size};
    std::memcpy(start, headers_.data(), headers_.size());
    if (layout_.is_ipv4) store_big<u16>(start + layout_.ip + 4, likely_id_);
    layout_.set_lengths(start, size);
    copy_short(start + layout_.bth, segment.data(), info.header_size);
    const u32 payload_size = size - info.header_size - icrc_size;
    const u32 share = crc_path.copy(start + payload_offset, &segment[info.header_size], payload_size, payload_size);
    const u32 given = load<u32>(&segment[size - icrc_size]);
    store(&frame[frame.size() - icrc_size], given);
    const Bytes packet = frame.subspan(layout_.ip);
    const u32 computed =
        crc_path.finish(packet.data(), static_cast<u32>(packet.size() - icrc_size), payload_offset - layout_.ip, share);
    const bool is_right = computed == given || find_id(packet, computed);
    ++likely_id_;
    return is_right ? Cause::none : Cause::bad_icrc;
}

// `computed` is the standard ICRC for the id that the packet has now. If another id explains the packet's own ICRC, the
// packet gets that id.
bool SegmentSplitter::find_id(Bytes packet, u32 computed) {
    const auto covered = static_cast<u32>(packet.size() - icrc_size);
    const u32 given = load<u32>(&packet[covered]);
    const auto is_explained = [&](u32 expected, u32 bytes) {
        if (expected == given || !layout_.is_ipv4) return expected == given;
        const std::optional<u16> difference = id_difference(expected ^ given, bytes);
        if (!difference || (!has_any_id_ && (likely_id_ ^ *difference) >= most_segments)) return false;
        likely_id_ ^= *difference;
        store_big<u16>(&packet[4], likely_id_);
        set_ipv4_checksum(packet.data());
        return true;
    };
    const ConstBytes transport = packet.first(covered).subspan(layout_.bth - layout_.ip);
    const std::optional<u32> soft_roce = soft_roce_flush_icrc(transport, computed);
    return is_explained(computed, covered) ||
           (soft_roce && is_explained(*soft_roce, covered + static_cast<u32>(transport.size())));
}

}  // namespace pvroce::wire

#include "emu/wire/segments.hpp"

#include "emu/wire/ipv4_id.hpp"
#include "tests/support/rig.hpp"

namespace pvroce::test {

struct Segments : Connected {
    [[nodiscard]] Data send_of(u32 size, u32 psn = 0) const {
        return forge(client, server, {.opcode = wire::opcode(wire::Service::rc, Operation::send_only), .psn = Psn{psn}},
                     pattern(size, psn));
    }
    static Bytes packet_in(Data& frame) { return Bytes{frame}.subspan(wire::ethernet_size); }
    static u32 joined(std::vector<Data>& frames) {
        return wire::join_segments(std::vector<Bytes>(frames.begin(), frames.end()));
    }

    // As a UDP socket shows it: with no IPv4 id.
    Cause split(const Data& sent, bool has_any_id, Data* received = nullptr) {
        Data headers = copy_of(ConstBytes{sent}.first(layout.bth));
        store<u16>(&headers[layout.ip + 4], 0);
        splitter.start(headers, ConstBytes{sent}.subspan(layout.bth), 0, has_any_id);
        Bytes frame;
        const Cause damage = splitter.next(buffer.data(), frame);
        if (received != nullptr) *received = copy_of(frame);
        return damage;
    }

    const wire::FrameLayout layout{send_of(0).data()};
    wire::SegmentSplitter splitter;
    std::array<u8, wire::buffer_size> buffer{};
};

TEST_F(Segments, ARenumberedPacketHasARightIcrcAndItsIdIsFoundAgain) {
    for (u32 size = 0; size <= wire::largest_path_mtu; size += 4) {
        Data frame = send_of(size);
        wire::renumber(packet_in(frame), static_cast<u16>(size * 40'503 + 1));
        wire::Packet packet;
        ASSERT_EQ(wire::parse(frame, packet), Cause::none) << size;
        Data received;
        ASSERT_EQ(split(frame, true, &received), Cause::none) << size;
        ASSERT_EQ(received, frame) << size;
    }
}

// A flipped bit changes the ICRC by an amount that depends only on its distance from the end. So these are all the
// pairs of a bit and a packet's length.
TEST_F(Segments, NoSingleFlippedBitPassesForAnotherSegmentsId) {
    constexpr u32 longest = wire::largest_path_mtu + wire::largest_overhead;
    std::map<u32, u32> distance_of_flip;
    Data zeros(longest);
    zeros[0] = 0x45;
    const u32 unflipped = wire::icrc(zeros);
    for (u32 bit = 8 * (wire::ipv4_size + wire::udp_size + 5); bit < 8 * longest; ++bit) {
        zeros[bit / 8] ^= 1U << bit % 8;
        distance_of_flip[wire::icrc(zeros) ^ unflipped] = longest - bit / 8;
        zeros[bit / 8] = 0;
    }
    for (u32 covered = 40; covered <= longest; covered += 4) {
        for (u16 difference = 1; difference < wire::most_segments; ++difference) {
            const u32 change = wire::icrc_difference(difference, covered);
            const auto flip = distance_of_flip.find(change);
            ASSERT_TRUE(flip == distance_of_flip.end() || flip->second > covered - wire::ipv4_size) << covered;
            ASSERT_NE(std::popcount(change), 1) << covered;
        }
    }
}

TEST_F(Segments, OnlyLowIdsAreAcceptedFromAPeerThatSegments) {
    for (const u16 id : {63, 64}) {
        Data frame = send_of(100);
        wire::renumber(packet_in(frame), id);
        EXPECT_EQ(split(frame, false), id < 64 ? Cause::none : Cause::bad_icrc);
    }
}

TEST_F(Segments, ADatagramEndsAtAnotherSizeFlowOrLimit) {
    const auto count = [this](std::initializer_list<u32> sizes) {
        std::vector<Data> frames;
        for (const u32 size : sizes) frames.push_back(send_of(size));
        return joined(frames);
    };
    EXPECT_EQ(count({64, 64, 32, 32}), 3U);
    EXPECT_EQ(count({32, 64}), 1U);
    std::vector many(100, send_of(64));
    EXPECT_EQ(joined(many), 64U);
    many.assign(100, send_of(4096));
    EXPECT_EQ(joined(many), 15U);
    many[5] =
        forge(server, client, {.opcode = wire::opcode(wire::Service::rc, Operation::send_only)}, pattern(4096, 0));
    EXPECT_EQ(joined(many), 5U);
    many[3] = forge(client, server, {.opcode = wire::opcode(wire::Service::rc, Operation::flush)});
    EXPECT_EQ(joined(many), 3U);
}

TEST_F(Segments, AJoinedDatagramSplitsIntoTheSameFramesAndADamagedOneCostsOnlyItself) {
    std::vector frames{send_of(1024, 1), send_of(1024, 2), send_of(1024, 3), send_of(5, 4)};
    ASSERT_EQ(joined(frames), 4U);
    frames[1][500] ^= 1;
    Data datagram;
    for (const Data& frame : frames) datagram.insert(datagram.end(), frame.begin() + layout.bth, frame.end());
    splitter.start(ConstBytes{frames[0]}.first(layout.bth), datagram, frames[0].size() - layout.bth, false);
    for (const Data& sent : frames) {
        Bytes frame;
        EXPECT_EQ(splitter.next(buffer.data(), frame), &sent == &frames[1] ? Cause::bad_icrc : Cause::none);
        EXPECT_EQ(copy_of(frame), sent);
    }
    EXPECT_TRUE(splitter.is_done());
}

}  // namespace pvroce::test

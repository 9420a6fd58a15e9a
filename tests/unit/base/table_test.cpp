#include "emu/base/table.hpp"

#include <gtest/gtest.h>

#include <map>

namespace pvroce::test {

TEST(Table, AStaleIdFindsNothingInAReusedSlot) {
    Table<int> table{1, 2, 4};
    int first = 0;
    int second = 0;
    const u32 old_id = table.reserve().value();
    table.publish(old_id, &first);
    EXPECT_EQ(table.find(old_id), &first);
    EXPECT_FALSE(table.reserve());
    table.erase(old_id);
    const u32 new_id = table.reserve().value();
    table.publish(new_id, &second);
    EXPECT_EQ(table.find(new_id), &second);
    EXPECT_EQ(table.find(old_id), nullptr);
    EXPECT_EQ(table.find(~0U), nullptr);
}

TEST(Table, RandomAndOrderlyIdsNeverShareASlot) {
    constexpr u32 capacity = 64;
    Table<int> table{1, capacity, 8};
    int object = 0;
    for (int round = 0; round < 3; ++round) {
        std::map<u32, u32> by_slot;
        while (const auto id = by_slot.size() % 3 == 0 ? table.reserve() : table.reserve_at_random()) {
            ASSERT_TRUE(by_slot.emplace(*id % capacity, *id).second);
            table.publish(*id, &object);
        }
        EXPECT_EQ(by_slot.size(), capacity - 1);
        u32 visited = 0;
        table.each([&visited](int&) { ++visited; });
        EXPECT_EQ(visited, capacity - 1);
        for (const auto& [slot, id] : by_slot) table.erase(id);
    }
}

TEST(Table, APointerKeepsTheTagInItsTopByte) {
    Table<int> table{1, 2, 8};
    int object = 0;
    auto* const tagged = std::bit_cast<int*>(std::bit_cast<u64>(&object) | u64{0xa5} << 56);
    for (int generation = 0; generation < 300; ++generation) {
        const u32 id = table.reserve().value();
        table.publish(id, tagged);
        ASSERT_EQ(table.find(id), tagged);
        table.erase(id);
    }
}

}  // namespace pvroce::test

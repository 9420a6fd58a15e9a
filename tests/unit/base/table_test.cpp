#include "emu/base/table.hpp"

#include <gtest/gtest.h>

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

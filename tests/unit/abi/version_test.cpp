#include "emu/abi/host/version.hpp"

#include <gtest/gtest.h>

namespace pvroce::test {

TEST(HostVersions, TheNewestThatBothEndsSpeakIsChosen) {
    using abi::host::common_version;
    EXPECT_EQ(common_version({1, 3}, {2, 5}), 3);
    EXPECT_EQ(common_version({2, 5}, {1, 3}), 3);
    EXPECT_EQ(common_version({2, 2}, {1, 9}), 2);
    EXPECT_EQ(common_version({1, 2}, {3, 4}), std::nullopt);
    EXPECT_EQ(common_version({4, 3}, {1, 9}), std::nullopt);
}

TEST(HostVersions, TheTagsOfVersion1AreUnderstood) {
    using abi::host::Versions;
    EXPECT_EQ(Versions::of_request(0x7076'7263'0000'0001).value().text(), "version 1");
    EXPECT_EQ(Versions::of_response(0).text(), "version 1");
    EXPECT_EQ(Versions::of_request(Versions{2, 300}.tag()).value().text(), "versions 2 to 300");
    EXPECT_FALSE(Versions::of_request(1).has_value());
}

}  // namespace pvroce::test

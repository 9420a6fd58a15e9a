#include "emu/offload/card.hpp"

#include <gtest/gtest.h>

#include "emu/offload/providers.hpp"

namespace pvroce::test {

TEST(Card, IwarpInfiniBandAndRoceV1AreNotRoceV2) {
    const ibv_port_attr ethernet{.link_layer = IBV_LINK_LAYER_ETHERNET};
    const std::vector<ibv_gid_entry> gids{{.gid_type = IBV_GID_TYPE_ROCE_V1}, {.gid_type = IBV_GID_TYPE_ROCE_V2}};
    EXPECT_TRUE(offload::speaks_roce_v2(IBV_TRANSPORT_IB, ethernet, gids));
    EXPECT_TRUE(offload::speaks_roce_v2(IBV_TRANSPORT_IB, ethernet, {}));
    EXPECT_FALSE(offload::speaks_roce_v2(IBV_TRANSPORT_IB, ethernet, std::span{gids}.first(1)));
    EXPECT_FALSE(offload::speaks_roce_v2(IBV_TRANSPORT_IWARP, ethernet, {}));
    EXPECT_FALSE(offload::speaks_roce_v2(IBV_TRANSPORT_IB, {.link_layer = IBV_LINK_LAYER_INFINIBAND}, {}));
}

TEST(Providers, OnlyThoseKnownToLeaveAddressesToTheCardAreAdmitted) {
    for (const char* const file :
         {"/usr/lib/libibverbs/librxe-rdmav34.so", "/opt/ofed-5.8/libmlx5.so.1", "libbnxt_re-rdmav59.so"}) {
        EXPECT_TRUE(offload::admit_provider("card0", file)) << file;
    }
    for (const char* const file : {"/lib/libhns-rdmav34.so", "/lib/libhns.so.1"}) {
        EXPECT_PRED_FORMAT2(testing::IsSubstring, "card0 cannot be used: its provider, hns, copies small messages",
                            offload::admit_provider("card0", file).error().message);
    }
    for (const char* const file : {"/lib/mlx5/libmlx6-rdmav99.so", "/lib/libmlx5x.so", ""}) {
        EXPECT_PRED_FORMAT2(testing::IsSubstring, "is not known to keep a guest's addresses away",
                            offload::admit_provider("card0", file).error().message);
    }
}

// This style of death test starts the program again, with the environment as it is by then.
TEST(Providers, ScatterToCqeIsOffWhateverTheEnvironmentSaidAndMustStayOff) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const bool was_admitted = offload::admit_provider("card0", "libmlx5.so.1").has_value();
    setenv("MLX5_SCATTER_TO_CQE", "1", 1);
    EXPECT_FALSE(offload::admit_provider("card0", "libmlx5.so.1"));
    EXPECT_EXIT(_exit(was_admitted ? 0 : 1), testing::ExitedWithCode(0), "");
    setenv("MLX5_SCATTER_TO_CQE", "0", 1);
}

}  // namespace pvroce::test

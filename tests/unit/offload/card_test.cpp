#include "emu/offload/card.hpp"

#include <gtest/gtest.h>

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

}  // namespace pvroce::test

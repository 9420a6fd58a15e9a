#include "daemon/bridge/vlan_learner.hpp"
#include "tests/support/rig.hpp"

namespace pvroce::test {

struct Vlans : Pair {
    // What node a's paired netdev would send for the address at a GID index.
    void announce(u32 index, u16 vlan) {
        const Gid address = a.address(index);
        Data frame(100);
        store_big<u16>(&frame[12], wire::ether_type_vlan);
        store_big<u16>(&frame[14], vlan);
        store_big<u16>(&frame[16], address.is_ipv4() ? wire::ether_type_arp : wire::ether_type_ipv6);
        u8* const packet = &frame[18];
        if (address.is_ipv4()) {
            std::memcpy(packet + 14, address.ipv4(), 4);
        } else {
            packet[6] = 58;
            packet[40] = 136;
            store(packet + 48, address);
        }
        learner.learn(frame);
    }

    u16 tag_from(u8 index) {
        End sender{a, {}};
        End receiver{b, {}};
        connect(sender, receiver, [index](abi::QpAttributes& attributes) { attributes.address.sgid_index = index; });
        sender.send(rdma(PVRDMA_WR_RDMA_WRITE, 0, {}), {});
        settle();
        EXPECT_EQ(sender.statuses(), Statuses{success});
        a.set_state(sender.qp, abi::QpState::reset);
        return wire::read_link_header(a.sent.back().bytes)->vlan;
    }

    daemon::VlanLearner learner{a.device, *this};
};

TEST_F(Vlans, EachGidSendsWithTheTagThatItWasAnnouncedWith) {
    announce(0, 100);
    EXPECT_EQ(std::tuple(tag_from(0), tag_from(1)), std::tuple(100, wire::no_vlan));
    announce(1, 200);
    announce(2, 300);
    EXPECT_EQ(std::tuple(tag_from(0), tag_from(1), tag_from(2)), std::tuple(100, 200, wire::no_vlan));
    announce(0, 0);
    EXPECT_EQ(tag_from(0), wire::no_vlan);
}

}  // namespace pvroce::test

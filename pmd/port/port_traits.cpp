#include "pmd/port/port_traits.hpp"

#include <rte_dev.h>
#include <rte_devargs.h>

#include "emu/base/text.hpp"
#include "emu/wire/ethernet.hpp"

namespace pvroce::pmd {
namespace {

constexpr u32 jumbo_mtu = 9000;
constexpr u32 tagged_header = wire::ethernet_size + wire::vlan_tag_size;
// Holds the largest RoCE frame, with room for a driver's own header.
constexpr u32 usual_buffer_size = 4352;

std::string_view driver_argument(const rte_eth_dev_info& info, std::string_view key) {
    const rte_devargs* const arguments = rte_dev_devargs(info.device);
    for (const std::string_view pair :
         split(arguments != nullptr && arguments->args != nullptr ? arguments->args : "", ',')) {
        if (pair.starts_with(key) && pair.substr(key.size()).starts_with('=')) return pair.substr(key.size() + 1);
    }
    return {};
}

}  // namespace

PortTraits PortTraits::of(const rte_eth_dev_info& info, u32 cores) {
    constexpr u32 default_slot = 2048;
    const std::string_view driver = info.driver_name;
    PortTraits traits{.mtu = 0, .buffer_size = usual_buffer_size};
    if (driver == "net_af_packet") {
        // The kernel puts this much before each frame that it receives, and cuts off what does not fit.
        constexpr u32 slot_header = 66;
        const u32 slot = parse_number<u16>(driver_argument(info, "framesz")).value_or(default_slot);
        traits.mtu = slot - slot_header - wire::ethernet_size;
        traits.takes_mtu = false;
        traits.buffer_size = std::max(slot, usual_buffer_size);
        // The kernel spreads frames over all of the driver's sockets, so every queue has to be read.
        traits.queues = info.max_rx_queues;
        traits.interface = driver_argument(info, "iface");
        return traits;
    }
    if (driver == "net_memif") {
        // The driver corrupts a frame that spans ring slots, so a frame must fit one.
        const u32 slot = parse_number<u16>(driver_argument(info, "bsize")).value_or(default_slot);
        traits.mtu = std::min(slot - tagged_header, jumbo_mtu);
        traits.takes_mtu = false;
        traits.reconnects_by_restart = driver_argument(info, "role") != "server";
        return traits;
    }
    // An AF_XDP buffer has to fit a page.
    if (driver == "net_af_xdp") traits.buffer_size = 3840 - RTE_PKTMBUF_HEADROOM;
    const bool scatters = (info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_SCATTER) != 0 || driver == "net_vhost";
    const bool chains = scatters && (info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_MULTI_SEGS) != 0;
    constexpr u32 driver_header = 64;
    traits.mtu = std::min({chains ? jumbo_mtu : traits.buffer_size - driver_header, u32{info.max_mtu},
                           std::max<u32>(info.max_rx_pktlen - tagged_header - RTE_ETHER_CRC_LEN, RTE_ETHER_MTU)});
    if (info.flow_type_rss_offloads != 0)
        traits.queues = std::min({cores, u32{info.max_rx_queues}, u32{info.max_tx_queues}});
    return traits;
}

}  // namespace pvroce::pmd

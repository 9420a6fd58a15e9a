// The uplink that --netdev names. Unlike DPDK's af_packet, it lets a core sleep, and sees the kernel's offloads.
#include <linux/if_packet.h>

#include "emu/base/log.hpp"
#include "emu/base/mapping.hpp"
#include "emu/net/network.hpp"
#include "emu/wire/offloads.hpp"
#include "pmd/port/packet_socket.hpp"
#include "pmd/port/port.hpp"

namespace pvroce::pmd {
namespace {

// The receive ring that the kernel shares with us.
constexpr u32 slot_size = 4352;
constexpr u32 block_size = 65'536;
constexpr u32 slots_per_block = block_size / slot_size;
constexpr u32 block_count = 128;
constexpr u32 slot_count = block_count * slots_per_block;

class NetdevPort final : public Port {
public:
    NetdevPort(rm::Cores& cores, u32 core_count, net::Network network)
        : Port{cores, core_count}, network_{std::move(network)} {}

    Result<> start(const std::string& interface_name) {
        name = interface_name;
        driver = "netdev";
        const auto interface = network_.find(name);
        if (!interface || !interface->mac) {
            return fail(Cause::bad_argument, "--netdev {}: there is no Ethernet interface of that name; see `ip link`",
                        name);
        }
        mac = interface->mac;
        PVROCE_LET(roce, open_packet_socket(Frames::roce));
        PVROCE_LET(other, open_packet_socket(Frames::other));
        PVROCE_LET(sink, occupy_roce_port());
        const tpacket_req geometry{block_size, block_count, slot_size, slot_count};
        if (setsockopt(roce.get(), SOL_PACKET, PACKET_RX_RING, &geometry, sizeof geometry) != 0)
            return system_failure("the receive ring of --netdev");
        PVROCE_LET(ring, Mapping::shared(roce.get(), 0, u64{block_size} * block_count));
        ring_ = std::move(ring);
        roce_ = std::move(roce);
        other_ = std::move(other);
        roce_port_ = std::move(sink);
        PVROCE_TRY(make_buffers(slot_size));
        return attach(interface->index);
    }

    Burst receive(u32 /*queue*/, Burst room) override {
        std::size_t count = 0;
        for (std::size_t looked = 0; looked < room.size(); ++looked) {
            u8* const slot =
                ring_.data() + next_slot_ / slots_per_block * block_size + next_slot_ % slots_per_block * slot_size;
            auto& header = *reinterpret_cast<tpacket2_hdr*>(slot);
            const std::atomic_ref status{header.tp_status};
            if ((status.load(std::memory_order_acquire) & TP_STATUS_USER) == 0) break;
            if (header.tp_snaplen != header.tp_len) {
                counters.count(Cause::frame_too_long);
            } else if (rte_mbuf* const buffer = rte_pktmbuf_alloc(pool_.get())) {
                Bytes frame{slot + header.tp_mac, header.tp_len};
                if ((header.tp_status & TP_STATUS_VLAN_VALID) != 0)
                    frame = wire::insert_vlan_tag(frame, header.tp_vlan_tci);
                set_size(buffer, frame.size());
                std::ranges::copy(frame, bytes_in(buffer).begin());
                room[count++] = buffer;
                count_frame(&Totals::rx_packets, &Totals::rx_bytes, frame.size());
            } else {
                break;
            }
            status.store(TP_STATUS_KERNEL, std::memory_order_release);
            next_slot_ = (next_slot_ + 1) % slot_count;
        }
        return room.first(count);
    }

    [[nodiscard]] int wakeup_fd() const override { return roce_.get(); }

    // If the interface is deleted and made again, as when a container restarts, the port attaches to the new one,
    // provided that it has the same MAC.
    Link check_link() override {
        const net::Interface interface = network_.find(name).value_or(net::Interface{});
        if (interface.index != 0 && interface.index != index_ && interface.mac == mac) (void)attach(interface.index);
        const bool has_other_mac = interface.index != 0 && interface.mac != mac;
        if (has_other_mac && !std::exchange(warned_of_mac_, true))
            log::warning("{} no longer has the MAC {}: restore it, or restart pvroced", name, mac->text());
        const bool is_ours = interface.index == index_ && !has_other_mac;
        return {is_ours && interface.is_running, interface.mtu};
    }

    Totals totals() override {
        tpacket_stats since_last{};
        socklen_t size = sizeof since_last;
        getsockopt(roce_.get(), SOL_PACKET, PACKET_STATISTICS, &since_last, &size);
        totals_.rx_missed += since_last.tp_drops;
        const auto read = [this](u64 Totals::* field) { return std::atomic_ref{totals_.*field}.load(); };
        return {read(&Totals::rx_packets), read(&Totals::rx_bytes), read(&Totals::tx_packets), read(&Totals::tx_bytes),
                totals_.rx_missed};
    }

    Result<> listen_to_all() override {
        return std::exchange(listens_to_all_, true) ? Result<>{}
                                                    : bind_packet_socket(other_, index_, PACKET_MR_PROMISC);
    }

    [[nodiscard]] int other_frames_fd() const override { return other_.get(); }

    void take_other_frames(const std::function<void(ConstBytes)>& take) override {
        for (u32 count = 0; count < burst_size && take_other_frame(take);) ++count;
    }

    bool send_other_frame(ConstBytes frame) override {
        wire::Offloads none{};
        std::array parts{iovec{&none, sizeof none}, iovec{const_cast<u8*>(frame.data()), frame.size()}};
        const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
        if (!listens_to_all_ || !up) return true;
        if (sendmsg(other_.get(), &message, 0) >= 0) {
            count_frame(&Totals::tx_packets, &Totals::tx_bytes, frame.size());
            return true;
        }
        if (errno != EMSGSIZE) return false;
        counters.count(Cause::frame_too_long);
        return true;
    }

private:
    Result<> attach(u32 index) {
        PVROCE_TRY(bind_packet_socket(roce_, index, PACKET_MR_ALLMULTI));
        if (listens_to_all_) PVROCE_TRY(bind_packet_socket(other_, index, PACKET_MR_PROMISC));
        index_ = index;
        return {};
    }

    u32 send(u32 /*queue*/, Burst frames) override {
        std::array<iovec, burst_size> parts{};
        std::array<mmsghdr, burst_size> messages{};
        for (std::size_t at = 0; at < frames.size(); ++at) {
            parts[at] = {bytes_in(frames[at]).data(), frames[at]->data_len};
            messages[at].msg_hdr = {.msg_iov = &parts[at], .msg_iovlen = 1};
        }
        const int sent = sendmmsg(roce_.get(), messages.data(), frames.size(), 0);
        if (sent < 0) {
            // The socket reports ENETDOWN once for each time the link went down, even if it is up again now.
            if (errno == EAGAIN || errno == ENETDOWN) return 0;
            discard(frames.first(1), errno == EMSGSIZE ? Cause::frame_too_long : Cause::uplink_overflow);
            return 1;
        }
        for (rte_mbuf* const buffer : frames.first(sent)) {
            count_frame(&Totals::tx_packets, &Totals::tx_bytes, buffer->data_len);
            rte_pktmbuf_free(buffer);
        }
        return sent;
    }

    bool take_other_frame(const std::function<void(ConstBytes)>& take) {
        wire::Offloads offloads{};
        std::array parts{iovec{&offloads, sizeof offloads},
                         iovec{&incoming_[wire::vlan_tag_size], incoming_.size() - wire::vlan_tag_size}};
        alignas(cmsghdr) std::array<u8, CMSG_SPACE(sizeof(tpacket_auxdata))> control{};
        msghdr message{nullptr, 0, parts.data(), parts.size(), control.data(), control.size(), 0};
        const ssize_t size = recvmsg(other_.get(), &message, 0) - static_cast<ssize_t>(sizeof offloads);
        if (size < static_cast<ssize_t>(wire::ethernet_size)) return false;
        Bytes frame{&incoming_[wire::vlan_tag_size], static_cast<std::size_t>(size)};
        count_frame(&Totals::rx_packets, &Totals::rx_bytes, frame.size());
        const auto details = load<tpacket_auxdata>(&control[CMSG_LEN(0)]);
        if ((details.tp_status & TP_STATUS_VLAN_VALID) != 0) {
            frame = wire::insert_vlan_tag(frame, details.tp_vlan_tci);
            offloads.checksum_start += wire::vlan_tag_size;
        }
        // Frames for the host itself, which can be most of them, are not bridged. So their checksums and segmentation
        // need not be finished.
        if (wire::destination_mac(frame.data()) == mac) return true;
        if ((message.msg_flags & MSG_TRUNC) != 0 || !wire::finish_offloads(offloads, frame, take))
            counters.count(Cause::frame_too_long);
        return true;
    }

    void count_frame(u64 Totals::* packets, u64 Totals::* bytes, u64 size) {
        std::atomic_ref{totals_.*packets}.fetch_add(1, std::memory_order_relaxed);
        std::atomic_ref{totals_.*bytes}.fetch_add(size, std::memory_order_relaxed);
    }

    net::Network network_;
    Fd roce_;
    Fd other_;
    Fd roce_port_;
    Mapping ring_;
    u32 next_slot_ = 0;
    u32 index_ = 0;
    bool listens_to_all_ = false;
    bool warned_of_mac_ = false;
    Totals totals_{};
    std::vector<u8> incoming_ = std::vector<u8>(65'536 + 256);
};

}  // namespace

Result<std::unique_ptr<Port>> Port::open_netdev(rm::Cores& cores, u32 core_count, const std::string& interface) {
    PVROCE_LET(network, net::Network::open());
    auto port = std::make_unique<NetdevPort>(cores, core_count, std::move(network));
    PVROCE_TRY(port->start(interface));
    return port;
}

}  // namespace pvroce::pmd

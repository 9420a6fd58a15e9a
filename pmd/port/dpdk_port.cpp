// The uplink that -a or --vdev names.
#include <rte_alarm.h>

#include "emu/base/fd.hpp"
#include "emu/net/network.hpp"
#include "pmd/port/packet_socket.hpp"
#include "pmd/port/port.hpp"
#include "pmd/port/port_traits.hpp"
#include "pmd/port/quirks.hpp"

namespace pvroce::pmd {
namespace {

// How long a memif server that has accepted our connection has to bring the link up, before the port connects again. A
// server that is still starting accepts and then hangs up, which the driver does not report, so the wait begins short
// and grows with each attempt.
constexpr Duration first_connect_wait = std::chrono::milliseconds{15};
constexpr Duration longest_connect_wait = std::chrono::milliseconds{500};

class DpdkPort final : public Port {
public:
    DpdkPort(rm::Cores& cores, u32 core_count, u16 id, const rte_eth_dev_info& info, Fd arrivals)
        : Port{cores, core_count},
          poll_cores_{cores},
          id_{id},
          info_{info},
          traits_{PortTraits::of(info, core_count)},
          arrivals_{std::move(arrivals)} {
        name = rte_dev_name(info.device);
        driver = info.driver_name;
        queues = traits_.queues;
        quirks::wait_before_driver_unmaps([&cores] { cores.synchronize(); });
    }
    DpdkPort(const DpdkPort&) = delete;
    DpdkPort& operator=(const DpdkPort&) = delete;
    ~DpdkPort() override {
        quirks::wait_before_driver_unmaps({});
        rte_eal_alarm_cancel(restart, this);
        quirks::park_interrupt_thread();
        rte_eth_dev_stop(id_);
        rte_eth_dev_close(id_);
    }

    Result<> start() {
        PVROCE_TRY(make_buffers(traits_.buffer_size));
        if (!traits_.interface.empty()) {
            PVROCE_LET(network, net::Network::open());
            network_ = std::move(network);
            mac = network_->find(traits_.interface).value_or(net::Interface{}).mac;
            // If another process has the UDP port, that stops the kernel's ICMP errors just as well.
            if (auto sink = occupy_roce_port()) roce_port_ = std::move(*sink);
        }
        int status = configure();
        if (status != 0 && traits_.takes_mtu && traits_.mtu > RTE_ETHER_MTU) {
            traits_.mtu = RTE_ETHER_MTU;
            status = configure();
        }
        if (status != 0) return refusal("be set up", status);
        // The driver would log each attempt to reach a server that is not there yet.
        if (traits_.reconnects_by_restart) rte_log_set_level_pattern("pmd.net.memif", RTE_LOG_CRIT);
        status = rte_eth_dev_start(id_);
        if (status != 0 && !traits_.reconnects_by_restart) return refusal("start", status);
        note_start(status);
        // The devices have MACs of their own. Virtual ports filter nothing, and some of them refuse these.
        rte_eth_promiscuous_enable(id_);
        rte_eth_allmulticast_enable(id_);
        return {};
    }

    Burst receive(u32 queue, Burst room) override {
        const Burst all =
            room.first(rte_eth_rx_burst(id_, static_cast<u16>(queue), room.data(), static_cast<u16>(room.size())));
        // The headers are in another CPU's cache, or in none. Prefetching the payloads too is slower.
        for (const rte_mbuf* const buffer : all) __builtin_prefetch(rte_pktmbuf_mtod(buffer, const u8*));
        std::size_t kept = 0;
        for (rte_mbuf* buffer : all) {
            // A frame that does not fit one segment is too long for RoCE. Its first segment still has the headers.
            const bool is_whole = rte_pktmbuf_linearize(buffer) == 0;
            if (!wire::is_roce(bytes_in(buffer))) {
                divert(buffer);
            } else if (is_whole) {
                room[kept++] = buffer;
            } else {
                discard({&buffer, 1}, Cause::frame_too_long);
            }
        }
        return room.first(kept);
    }

    Link check_link() override {
        if (restarting_) return {false, traits_.mtu};
        Link state{driver_has_link(), traits_.mtu};
        if (network_) {
            const net::Interface interface = network_->find(traits_.interface).value_or(net::Interface{});
            const bool is_ours = interface.index == info_.if_index;
            state = {state.up && is_ours && interface.is_running, std::min(state.mtu, interface.mtu)};
        }
        if (state.up) reset_backoff();
        // A restart waits until `up` is false, because only then do the poll cores keep out of the driver.
        if (traits_.reconnects_by_restart && !state.up && !up && Clock::now() >= next_restart_) {
            restarting_ = true;
            // An alarm runs on DPDK's interrupt thread, so the restart cannot race with the driver's own handlers.
            rte_eal_alarm_set(1, restart, this);
        }
        return state;
    }

    Totals totals() override {
        rte_eth_stats stats{};
        rte_eth_stats_get(id_, &stats);
        return {stats.ipackets, stats.ibytes, stats.opackets, stats.obytes, stats.imissed + stats.rx_nombuf};
    }

    Result<> listen_to_all() override { return {}; }
    [[nodiscard]] int other_frames_fd() const override { return arrivals_.get(); }

    void take_other_frames(const std::function<void(ConstBytes)>& take) override {
        eventfd_t ignored = 0;
        eventfd_read(arrivals_.get(), &ignored);
        announced_ = false;
        std::array<rte_mbuf*, diverted_size> buffers{};
        std::vector<u8> scratch;
        for (rte_mbuf* const buffer : Burst{buffers}.first(diverted_.pop(buffers))) {
            scratch.resize(buffer->pkt_len);
            take({static_cast<const u8*>(rte_pktmbuf_read(buffer, 0, buffer->pkt_len, scratch.data())),
                  buffer->pkt_len});
            rte_pktmbuf_free(buffer);
        }
    }

    bool send_other_frame(ConstBytes frame) override {
        if (!fits(frame)) {
            counters.count(Cause::frame_too_long);
            return true;
        }
        // Leaves most of the queue, and of the pool, to RoCE.
        rte_mbuf* first = backlog(0) < queue_size / 8 ? rte_pktmbuf_alloc(pool_.get()) : nullptr;
        for (rte_mbuf* piece = first; piece != nullptr;) {
            set_size(piece, std::min<std::size_t>(frame.size(), rte_pktmbuf_tailroom(piece)));
            std::copy_n(frame.begin(), piece->data_len, bytes_in(piece).begin());
            frame = frame.subspan(piece->data_len);
            if (piece != first) rte_pktmbuf_chain(first, piece);
            piece = frame.empty() ? nullptr : rte_pktmbuf_alloc(pool_.get());
        }
        if (frame.empty()) {
            enqueue(0, {&first, 1});
        } else {
            rte_pktmbuf_free(first);
        }
        return frame.empty();
    }

private:
    static constexpr u32 diverted_size = 256;

    u32 send(u32 queue, Burst frames, bool /*expects_more*/) override {
        return rte_eth_tx_burst(id_, static_cast<u16>(queue), frames.data(), static_cast<u16>(frames.size()));
    }

    int configure() {
        rte_eth_conf settings{};
        if (traits_.takes_mtu) settings.rxmode.mtu = traits_.mtu;
        settings.rxmode.offloads = info_.rx_offload_capa & RTE_ETH_RX_OFFLOAD_SCATTER;
        settings.txmode.offloads = info_.tx_offload_capa & RTE_ETH_TX_OFFLOAD_MULTI_SEGS;
        if (queues > 1 && info_.flow_type_rss_offloads != 0) {
            settings.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
            // Each connection has a UDP source port of its own, so RSS spreads connections over the queues.
            settings.rx_adv_conf.rss_conf.rss_hf = info_.flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP);
        }
        const auto count = static_cast<u16>(queues);
        u16 receiving = descriptors;
        u16 sending = descriptors;
        int status = rte_eth_dev_configure(id_, count, count, &settings);
        if (status == 0) status = rte_eth_dev_adjust_nb_rx_tx_desc(id_, &receiving, &sending);
        const auto socket = static_cast<unsigned>(rte_eth_dev_socket_id(id_));
        for (u16 queue = 0; queue < count && status == 0; ++queue) {
            status = rte_eth_rx_queue_setup(id_, queue, receiving, socket, nullptr, pool_.get());
            if (status == 0) status = rte_eth_tx_queue_setup(id_, queue, sending, socket, nullptr);
        }
        return status;
    }

    // Hands a frame that is not RoCE to the control thread.
    void divert(rte_mbuf* buffer) {
        if (diverted_.push({&buffer, 1}) == 0) return discard({&buffer, 1}, Cause::companion_overflow);
        if (!announced_.exchange(true)) eventfd_write(arrivals_.get(), 1);
    }

    // A start fails if no server is listening, and the next check_link() then tries again at once.
    void note_start(int status) {
        if (status != 0) return reset_backoff();
        next_restart_ = Clock::now() + connect_wait_;
        connect_wait_ = std::min(connect_wait_ * 5 / 4, longest_connect_wait);
    }

    void reset_backoff() {
        next_restart_ = {};
        connect_wait_ = first_connect_wait;
    }

    [[nodiscard]] bool driver_has_link() const {
        rte_eth_link link{};
        return rte_eth_link_get_nowait(id_, &link) == 0 && link.link_status == RTE_ETH_LINK_UP;
    }

    static void restart(void* self) {
        auto& port = *static_cast<DpdkPort*>(self);
        // A core that saw the link up may still be in the driver, however long ago that was.
        port.poll_cores_.synchronize();
        // The last attempt to connect may have succeeded meanwhile.
        if (!port.driver_has_link()) {
            rte_eth_dev_stop(port.id_);
            port.note_start(rte_eth_dev_start(port.id_));
        }
        port.restarting_ = false;
    }

    [[nodiscard]] Failure refusal(std::string_view action, int status) const {
        return fail(Cause::system_error, "the DPDK port {} could not {} ({}): check its arguments", name, action,
                    rte_strerror(std::abs(status)));
    }

    rm::Cores& poll_cores_;
    const u16 id_;
    const rte_eth_dev_info info_;
    PortTraits traits_;
    Ring<rte_mbuf*> diverted_{diverted_size};
    Fd roce_port_;
    Fd arrivals_;
    std::atomic<bool> announced_{false};
    // If there is a kernel interface underneath.
    std::optional<net::Network> network_;
    // These two belong to the interrupt thread while `restarting_` is set, and otherwise to the control thread.
    Time next_restart_;
    Duration connect_wait_ = first_connect_wait;
    std::atomic<bool> restarting_{false};
};

}  // namespace

Result<std::unique_ptr<Port>> Port::open_dpdk(rm::Cores& cores, u32 core_count) {
    const u16 count = rte_eth_dev_count_avail();
    if (count == 0) return nullptr;
    if (count > 1)
        return fail(Cause::bad_argument, "DPDK has {} ports, and the switch has one uplink: name only one", count);
    const auto id = static_cast<u16>(rte_eth_find_next_owned_by(0, RTE_ETH_DEV_NO_OWNER));
    rte_eth_dev_info info{};
    if (const int status = rte_eth_dev_info_get(id, &info); status != 0)
        return system_failure("the DPDK port", -status);
    PVROCE_LET(arrivals, make_eventfd());
    auto port = std::make_unique<DpdkPort>(cores, core_count, id, info, std::move(arrivals));
    PVROCE_TRY(port->start());
    return port;
}

}  // namespace pvroce::pmd

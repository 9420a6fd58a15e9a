// A stream of messages between two devices of one daemon.
#pragma once

#include <thread>

#include "daemon/served_device.hpp"
#include "harness/guest_driver.hpp"

namespace pvroce::harness {

enum class Verb { write, read, send };

struct WorkloadOptions {
    Verb verb = Verb::write;
    u32 size = 65'536;
    u32 mtu = wire::largest_path_mtu;
    u32 qps = 1;
    u32 idle_qps = 0;
    // At each end. The QPs are dealt among them, and so among the poll cores.
    u32 cqs = 1;
    // The driver sleeps after an empty poll, for when the poll cores or a card made of software need its CPU.
    bool naps = false;
    // Requests outstanding on each QP. A power of two.
    u32 depth = 128;
    // Bytes that the messages go round in at each end; at least one message.
    u64 memory = 0;
    // Each message gets a payload and a place of its own, and is compared when it completes.
    bool checked = false;
    // If a card is named, both ends are offloaded to it, and have this address of its.
    std::string card;
    Gid card_address;

    // Requests for each completion.
    [[nodiscard]] u32 signal_interval() const { return checked ? 1 : std::clamp(depth / 4, 1U, 16U); }
};

inline void nap() { std::this_thread::sleep_for(std::chrono::microseconds{200}); }

class Workload {
public:
    Workload(pmd::DataPlane& plane, const WorkloadOptions& options);

    // Gives messages a second. Throws on a failed completion or a wrong byte.
    double run(Duration duration);
    // The median time from posting a WRITE, alone, until its last byte is seen at the other end.
    Duration latency(Duration duration);

    [[nodiscard]] Bytes source() const { return source_.bytes; }
    [[nodiscard]] Bytes destination() const { return destination_.bytes; }

private:
    struct End {
        End(pmd::DataPlane& plane, const WorkloadOptions& options, u8 number, u64 ram);

        Gid gid;
        rm::GidClaims claims;
        std::unique_ptr<daemon::ServedDevice> device;
        GuestDriver driver;
    };

    struct Lane {
        DriverQp requester;
        DriverQp responder;
        u64 memory_start;
        u32 posted = 0;
        u32 completed = 0;
    };

    Lane connect(u32 depth, u32 cq_index);
    void fill(u32 lane_index);
    void post(u32 lane_index);
    u64 reap(DriverCq& send_cq);
    void compare(u32 lane_index, u32 message) const;
    [[nodiscard]] u64 checked_offset(u32 lane_index, u32 message) const;

    WorkloadOptions options_;
    u32 signal_interval_;
    u64 memory_;
    // Cores that wrote the same bytes would be timing their caches.
    u64 memory_per_cq_;
    End requester_;
    End responder_;
    Buffer source_{};
    Buffer destination_{};
    std::vector<DriverCq> send_cqs_;
    std::vector<DriverCq> recv_cqs_;
    std::vector<Lane> lanes_;
    // Lanes with room for more requests.
    std::vector<u32> hungry_;
    u64 position_ = 0;
    u64 outstanding_ = 0;
};

}  // namespace pvroce::harness

// A stream of messages between two devices of one daemon.
#pragma once

#include "apps/pvroce-bench/guest_driver.hpp"
#include "pmd/data_plane.hpp"

namespace pvroce::apps {

enum class Verb { write, read, send };

struct WorkloadOptions {
    Verb verb = Verb::write;
    u32 size = 65'536;
    u32 mtu = wire::largest_path_mtu;
    u32 qps = 1;
    u32 idle_qps = 0;
    // Requests outstanding on each QP. A power of two.
    u32 depth = 128;
    // Bytes that the messages go round in at each end; at least one message.
    u64 memory = 0;
    // Each message gets a payload and a place of its own, and is compared when it completes.
    bool checked = false;
};

class Workload {
public:
    Workload(pmd::DataPlane& plane, const WorkloadOptions& options);

    // Gives messages a second. Throws on a failed completion or a wrong byte.
    double run(Duration duration);

    [[nodiscard]] Bytes source() const { return source_.bytes; }
    [[nodiscard]] Bytes destination() const { return destination_.bytes; }

private:
    struct End {
        End(pmd::DataPlane& plane, rm::GidClaims& claims, u8 number, u64 ram);

        Gid gid;
        pmd::SoftDevice device;
        GuestDriver driver;
    };

    struct Lane {
        DriverQp requester;
        DriverQp responder;
        u32 posted = 0;
        u32 completed = 0;
    };

    Lane connect(u32 depth);
    void fill(u32 lane_index);
    void post(u32 lane_index);
    u64 reap();
    void compare(u32 lane_index, u32 message) const;
    [[nodiscard]] u64 checked_offset(u32 lane_index, u32 message) const;

    WorkloadOptions options_;
    // Requests for each completion.
    u32 signal_interval_;
    u64 memory_;
    rm::GidClaims claims_;
    End requester_;
    End responder_;
    Buffer source_{};
    Buffer destination_{};
    DriverCq send_cq_{};
    DriverCq recv_cq_{};
    std::vector<Lane> lanes_;
    // Lanes with room for more requests.
    std::vector<u32> hungry_;
    u64 position_ = 0;
    u64 outstanding_ = 0;
};

}  // namespace pvroce::apps

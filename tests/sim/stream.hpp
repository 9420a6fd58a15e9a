// Random RC requests in one direction of a connection, and a plain model of what they must do.
#pragma once

#include <deque>
#include <random>

#include "apps/pvroce-bench/virtual_core.hpp"

namespace pvroce::sim {

using Random = std::mt19937_64;

inline constexpr u32 slots = 8;
// At the smallest MTU, more than a window, and more than two pieces of a READ.
inline constexpr u32 slot_size = 72'000;
// A stream has slots of its own at both ends, and after them a word for its atomics.
inline constexpr u32 stream_bytes = slots * slot_size + sizeof(u64);

struct End {
    explicit End(apps::VirtualNode& owner);

    // Throws unless the range is as the model has it.
    void check(u32 offset, u32 size) const;

    apps::VirtualNode& node;
    apps::DriverCq send_cq;
    apps::DriverCq recv_cq;
    apps::DriverQp qp;
    apps::Buffer buffer;
    // The buffer as it will be when every posted request has completed.
    std::vector<u8> model;
};

class Stream {
public:
    Stream(End& from, End& to, u32 base) : from_{from}, to_{to}, base_{base} {}

    void begin(u32 requests, u32 path_mtu);
    // Does nothing when all are posted, or the slots are taken.
    void post(Random& random);
    // Receives come late, so that RNR NAKs are part of the mix.
    void post_receives();
    // Throws unless each completion is the next that is due, and its memory is right by now.
    void check_completions();
    [[nodiscard]] bool is_finished() const { return unposted_ == 0 && sends_.empty(); }

private:
    struct Request {
        u64 id;
        u32 opcode;
        u32 local;
        u32 remote;
        u32 size;
        bool signaled;
    };

    u32 choose_size(Random& random) const;
    abi::SendWqe model_atomic(const Request& request, Random& random);
    void check_receive(const abi::Cqe& entry);
    void check_send(const abi::Cqe& entry);

    End& from_;
    End& to_;
    const u32 base_;
    u32 path_mtu_ = 0;
    u32 unposted_ = 0;
    u64 next_id_ = 0;
    std::deque<Request> sends_;
    std::deque<Request> receives_;
    std::vector<Request> unposted_receives_;
};

}  // namespace pvroce::sim

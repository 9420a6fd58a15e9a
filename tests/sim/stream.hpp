// One direction of a connection: its queues, and the checks on what they complete.
#pragma once

#include "tests/sim/node.hpp"

namespace pvroce::sim {

// A request, and what it must do.
struct Request {
    abi::SendWqe wqe{};
    Sges local;
    bool is_inline = false;
    // What it moves, and to which bytes. A SEND's are those of its receive.
    Data payload;
    Sges destination;

    // Other than success only for a request that is meant to fail.
    std::vector<abi::WcStatus> statuses{PVRDMA_WC_SUCCESS};
    abi::WcStatus receive_status = PVRDMA_WC_SUCCESS;
    // In place of a receive that fits.
    std::optional<Sges> bad_receive;
    // From now on, a failure must leave the destination as it is.
    bool may_not_land = false;
    // Follows its successful completion.
    std::function<void()> then;
    bool was_received = false;

    [[nodiscard]] u32 opcode() const { return wqe.opcode; }
    [[nodiscard]] bool has_immediate() const {
        return opcode() == PVRDMA_WR_SEND_WITH_IMM || opcode() == PVRDMA_WR_RDMA_WRITE_WITH_IMM;
    }
    [[nodiscard]] bool is_write() const {
        return opcode() == PVRDMA_WR_RDMA_WRITE || opcode() == PVRDMA_WR_RDMA_WRITE_WITH_IMM;
    }
    [[nodiscard]] bool takes_receive() const {
        return opcode() == PVRDMA_WR_SEND || opcode() == PVRDMA_WR_SEND_WITH_INV || has_immediate();
    }
    [[nodiscard]] bool is_signaled() const { return (wqe.send_flags & abi::send_flag::signaled) != 0; }
    [[nodiscard]] bool allows(u32 status) const { return std::ranges::count(statuses, status) != 0; }
};
using RequestPointer = std::shared_ptr<Request>;

struct End {
    static constexpr u32 depth = 128;

    End(Node& owner, abi::QpType type, bool uses_srq);

    void pair_with(const End& peer) { node.library.pair(qp, peer.qp.number, send_cq, recv_cq, srq); }

    Node& node;
    harness::DriverSrq* srq = nullptr;
    harness::DriverCq send_cq;
    harness::DriverCq recv_cq;
    harness::DriverQp qp;
};

class Stream;

// What both directions of a connection share.
struct Conditions {
    abi::QpType type;
    u32 path_mtu;
    u8 gid_index;
    // Whether packets can be lost or pass each other.
    bool is_lossy;
    // The stream with a request that is meant to fail. From then on, the other one's may time out or be flushed.
    const Stream* doomed = nullptr;
    // The QPs have been put in the error state.
    bool has_ended = false;
};

class Stream {
public:
    // For an SRQ, UC and UD, where a receive cannot be made to fit its message.
    static constexpr u32 longest_anonymous = 9000;

    Stream(End& sender, End& receiver, Conditions& shared, Record& record)
        : from{sender}, to{receiver}, conditions{shared}, record_{record} {}

    void post(const RequestPointer& request);
    // On RC they come late, so that RNR NAKs are part of the mix.
    void post_receives();
    // Throws unless each completion is one that is due, and its memory is right by now.
    void check_completions(Duration time);
    [[nodiscard]] bool is_idle() const { return std::ranges::none_of(sends_, &Request::is_signaled); }
    // Once nothing more can happen.
    void check_the_rest();

    [[nodiscard]] bool is_reliable() const { return conditions.type == abi::QpType::rc; }
    [[nodiscard]] bool has_anonymous_receives() const { return !is_reliable() || to.srq != nullptr; }

    End& from;
    End& to;
    Conditions& conditions;

private:
    [[nodiscard]] bool delivers_all() const {
        return is_reliable() || (!conditions.is_lossy && conditions.doomed == nullptr);
    }
    [[nodiscard]] Node& destination_of(const Request& request) const {
        return request.is_write() ? to.node : from.node;
    }
    [[nodiscard]] bool matches(const Request& request, const abi::Cqe& entry, const Sges& receive) const;
    void check_receive(const abi::Cqe& entry);
    void check_send(const abi::Cqe& entry);
    [[nodiscard]] bool may_fail(const Request& request, u32 status) const;
    void check_success(const RequestPointer& request);

    Record& record_;
    Digest send_completions_;
    Digest receive_completions_;
    u64 next_id_ = 0;
    bool has_failed_ = false;
    bool has_failed_receive_ = false;
    std::deque<RequestPointer> sends_;
    // The requests that take a receive, and have not been seen to.
    std::deque<RequestPointer> messages_;
    std::vector<RequestPointer> lacking_receives_;
    // The ids of those on the QP's own queue.
    std::deque<u64> receives_;
    // Those that may have moved all, some or none of their bytes.
    std::vector<RequestPointer> uncertain_;
};

}  // namespace pvroce::sim

// Two guests' devices joined by a link that the test controls, on one thread and on virtual time.
#pragma once

#include <gtest/gtest.h>

#include <deque>

#include "harness/virtual_core.hpp"

namespace pvroce::test {

using namespace std::chrono_literals;
using harness::Buffer;
using harness::DriverCq;
using harness::DriverQp;
using harness::QpShape;
using wire::Operation;

using Data = std::vector<u8>;
using Sges = std::vector<abi::Sge>;

Gid gid(const std::string& text);
// Bytes that differ for each seed and position.
Data pattern(std::size_t size, u32 seed);
inline Data copy_of(ConstBytes bytes) { return {bytes.begin(), bytes.end()}; }

struct Frame {
    explicit Frame(ConstBytes frame);

    [[nodiscard]] Operation operation() const { return wire::operation_of(headers.opcode); }
    [[nodiscard]] u32 psn() const { return headers.psn.value(); }

    Data bytes;
    wire::Headers headers;
    u32 payload_size;
    Time sent{};
};

class Rig;

class Node : public harness::VirtualNode {
public:
    Node(Rig& rig, u8 number, bool mapped_doorbells = false);

    [[nodiscard]] u64 errors(Cause cause) const { return device.counters.errors(cause); }
    abi::QpState state(const DriverQp& qp) { return driver.command(abi::QueryQp{qp.handle}).state; }
    void set_state(const DriverQp& qp, abi::QpState state) { driver.modify(qp, abi::qp_mask::state, {.state = state}); }
    std::vector<abi::Event> events();
    std::vector<u32> notifications();

    // Frames that this node has sent, whether or not they arrived.
    std::vector<Frame> sent;
};

abi::SendWqe request(u32 opcode, u64 wr_id = 0, u32 flags = abi::send_flag::signaled);
abi::SendWqe rdma(u32 opcode, u64 address, Key key, u64 wr_id = 0);
abi::SendWqe atomic(u32 opcode, u64 address, Key key, u64 compare_add, u64 swap = 0);

// A QP with a CQ and a buffer of its own.
struct End {
    End(Node& owner, const QpShape& shape, u64 buffer_size = 65'536);

    void send(const abi::SendWqe& wqe, const Sges& sges);
    void expect(u64 wr_id, const Sges& sges);
    std::vector<abi::Cqe> completions();
    std::vector<u32> statuses();
    [[nodiscard]] Data read(u64 offset, u64 size) const { return copy_of(buffer.bytes.subspan(offset, size)); }
    void write(u64 offset, ConstBytes data) const { std::ranges::copy(data, &buffer.bytes[offset]); }
    [[nodiscard]] abi::QpState state() const { return node.state(qp); }

    Node& node;
    DriverCq cq;
    DriverQp qp;
    Buffer buffer;
};

class Rig : public harness::VirtualCore {
public:
    using Tweak = std::function<void(abi::QpAttributes&)>;

    // Both ends get the same attributes, but for the peer's address. The path MTU is 1024 and the first PSN 0x100.
    static void connect(End& one, End& other, const Tweak& tweak = {});

    // Runs until nothing is left to do at this time.
    void settle();
    // Runs for a time, and fires the timers on the way.
    void pass(Duration duration);
    // Delivers a frame now.
    void deliver(ConstBytes frame);
    // A packet as `from` would send it to `to`.
    static Data forge(const End& from, const End& to, wire::Headers headers, ConstBytes payload = {});
    void inject(const End& from, const End& to, Operation operation, wire::Headers headers, ConstBytes payload = {});

    void report(const diag::Incident& incident) override { explanations.push_back(explain(incident.error)); }

    // Returns whether a frame gets through.
    std::function<bool(const Frame&)> link = [](const Frame&) { return true; };
    // The most frames that the link takes in one turn.
    u32 link_burst = roce::TxBatch::capacity;
    std::vector<std::string> explanations;

private:
    bool turn();
    void receive_alone(ConstBytes frame);

    std::deque<Frame> waiting_;

public:
    Node a{*this, 1};
    Node b{*this, 2};
};

// Two ends, not yet connected.
class Pair : public testing::Test, public Rig {
public:
    End client{a, {.sges = 4}};
    End server{b, {.sges = 4}};
};

class Connected : public Pair {
public:
    Connected() { connect(client, server); }
};

inline constexpr u32 first_psn = 0x100;
inline constexpr u32 mtu = 1024;
inline constexpr u32 success = PVRDMA_WC_SUCCESS;
inline constexpr u32 flushed = PVRDMA_WC_WR_FLUSH_ERR;
using Statuses = std::vector<u32>;
using Operations = std::vector<Operation>;
using Events = std::vector<abi::Event>;

Operations operations(const std::vector<Frame>& frames);

}  // namespace pvroce::test

// The part of a queue pair that every back end has.
#pragma once

#include "emu/abi/host/doorbell.hpp"
#include "emu/rm/gid_table.hpp"
#include "emu/rm/queues.hpp"

namespace pvroce::rm {

struct QpSetup {
    Context* client = nullptr;
    u32 handle = 0;
    abi::QpType type = abi::QpType::rc;
    bool signal_all = false;
    Pd* pd = nullptr;
    Cq* send_cq = nullptr;
    Cq* recv_cq = nullptr;
    Srq* srq = nullptr;
    abi::SharedWord* status = nullptr;
    queue::WorkQueue sq;
    queue::WorkQueue rq;
    mem::RingMemory memory;
    std::shared_ptr<AffinityGroup> group;
    Budget::Charge charge;
};

// A checked ibv_modify_qp call.
struct QpChange {
    u32 mask = 0;
    // All of the QP's attributes as they are to be.
    abi::QpAttributes attributes{};
    // The entry that the address's sgid_index names, when the address changes.
    GidEntry source;
};

struct QpTotals {
    u64 tx_packets = 0;
    u64 tx_bytes = 0;
    u64 rx_packets = 0;
    u64 rx_bytes = 0;
    u64 retransmissions = 0;
    u64 error_completions = 0;
};

// Apart from `core`, `number` and the setup's constants, only the owning core touches a QP.
class Qp : public QpSetup {
public:
    static constexpr u32 flush_batch_size = 512;

    Qp(QpSetup setup, Qpn qpn) : QpSetup{std::move(setup)}, number{qpn} { set_core(group->core); }
    Qp(const Qp&) = delete;
    Qp& operator=(const Qp&) = delete;
    virtual ~Qp() = default;

    // The client has posted work, or the QP has come to this core.
    virtual void wake() = 0;
    // The core forgets the QP, which is being destroyed or moved.
    virtual void leave() = 0;
    virtual void modify(const QpChange& change) = 0;
    virtual void fail(const QpError& error) = 0;
    // In the error and SQE states, flushes a batch of requests, and returns whether more are left.
    virtual bool flush_batch() { return false; }
    // The attributes, with the PSNs as they now stand.
    [[nodiscard]] virtual abi::QpAttributes query() const = 0;

    // If the peer is in this daemon.
    [[nodiscard]] virtual std::optional<u32> peers_core() const { return std::nullopt; }

    // These follow modify() and query() on the caller's thread, for what is too slow for a poll core.
    virtual Result<> finish_modify(const QpChange& /*change*/) { return {}; }
    virtual void finish_query(abi::QpAttributes& /*attributes*/) {}

    [[nodiscard]] abi::QpState state() const { return attributes.state; }
    [[nodiscard]] bool is_datagram() const { return type == abi::QpType::ud || type == abi::QpType::gsi; }

    void set_core(u32 owner) {
        store_status((status_ & ~abi::qp_status::core_mask) | abi::qp_status::exists | owner);
        core.store(owner, std::memory_order_release);
    }

    [[nodiscard]] bool has_status(u32 flag) const { return (status_ & flag) != 0; }
    void set_status(u32 flag, bool set) { store_status(set ? status_ | flag : status_ & ~flag); }

    const Qpn number;
    std::atomic<u32> core{0};
    abi::QpAttributes attributes{};
    QpTotals totals;
    u32 scan_position = 0;
    // Only the control path uses these.
    std::vector<Gid> multicast_groups;

private:
    // A full fence, so that the ring can be checked for a post that saw the old status.
    void store_status(u32 value) { status->store(status_ = value); }

    u32 status_ = 0;
};

}  // namespace pvroce::rm

// The driver's side of CQs, SRQs and QPs.
#pragma once

#include <unordered_set>

#include "client/verbs/context.hpp"
#include "emu/abi/driver_ring.hpp"
#include "emu/abi/pvrdma/work.hpp"

namespace pvroce::client {

struct Channel : ibv_comp_channel {
    u32 handle = 0;
    Descriptor pipe;
};

// ibv_cq_ex begins as ibv_cq does.
struct Cq : ibv_cq_ex {
    static Cq& of(ibv_cq* cq) { return *static_cast<Cq*>(reinterpret_cast<ibv_cq_ex*>(cq)); }
    ibv_cq* base() { return ibv_cq_ex_to_cq(this); }

    // Drops a QP's unpolled entries, so that none is taken for those of the handle's next QP.
    void discard_entries_of(u32 qp_handle);

    // Never held while the program's own code runs, so any verb may be called between ibv_start_poll() and
    // ibv_end_poll().
    QueueLock lock;
    // The fork generation in which a thread is between those two, or 0. It keeps other threads' batches out.
    std::atomic<u32> batch_in{0};
    abi::DriverRing ring;
    abi::SharedWord* arm = nullptr;
    QueuePlace place{};
    // The entry that an extended poll is at.
    ibv_wc current{};
    std::unordered_set<Qp*> users;
    u32 completion_events = 0;
    u32 async_events = 0;
};

struct WorkRing : abi::DriverRing {
    void lay(const abi::DriverRing& ring, u32 sge_limit) {
        static_cast<abi::DriverRing&>(*this) = ring;
        max_sges = sge_limit;
    }

    // Publishes, and orders that before the look at the status word that follows.
    void publish_and_fence() const { producer().store(abi::ring_index(tail, depth())); }

    QueueLock lock;
    u32 max_sges = 0;
};

struct Srq : ibv_srq {
    WorkRing ring;
    QueuePlace place{};
    u32 async_events = 0;
};

struct Ah : ibv_ah {
    abi::AddressVector vector{};
};

struct Qp : ibv_qp_ex {
    static Qp& of(ibv_qp* qp) { return *static_cast<Qp*>(reinterpret_cast<ibv_qp_ex*>(qp)); }

    // Room for the calls that a newer verbs.h adds to ibv_qp_ex.
    std::array<void*, 16> newer_calls{};
    WorkRing sq;
    WorkRing rq;
    const abi::SharedWord* status = nullptr;
    u32 max_inline = 0;
    // The send queue index after the last READ, atomic or fenced request, until that has retired.
    std::optional<u32> barrier;
    bool signal_all = false;
    bool extended = false;
    QueuePlace place{};
    u32 async_events = 0;

    // The batch that ibv_wr_start() has begun.
    u32 batch_start = 0;
    int batch_error = 0;
    abi::SendWqe* building = nullptr;
    // The windows that it binds, and their keys once it is posted.
    std::vector<std::pair<ibv_mw*, u32>> batch_binds;
};

void install_builder_calls(Qp& qp);
Outcome<Mac> resolve(Context& context, const ibv_ah_attr& address);

}  // namespace pvroce::client

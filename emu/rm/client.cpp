// A client's life, and its objects other than QPs.
#include "emu/rm/client.hpp"

#include "emu/base/log.hpp"

namespace pvroce::rm {
namespace {

template <class Queue>
Result<> charge_queue(Budget& budget, Queue& queue) {
    PVROCE_LET(charge, budget.charge(sizeof(Queue) + sizeof(Group) + queue.memory.pages().size_bytes()));
    queue.charge = std::move(charge);
    return {};
}

Result<Region*> unbound_region(const Handles<Region>& regions, u32 handle) {
    PVROCE_LET(region, regions.get(handle));
    if (region->bound_windows != 0) return fail(Cause::object_in_use, "a memory window is still bound to this MR");
    return region;
}

// No core knows a queue that no QP uses.
template <class Queue>
Result<std::unique_ptr<Queue>> remove_queue(Handles<Queue>& queues, u32 handle) {
    PVROCE_LET(queue, queues.get(handle));
    if (queue->users != 0) return fail(Cause::object_in_use, "a QP still uses this queue");
    if (queue->group) queue->group->queues.erase(queue);
    return queues.remove(handle);
}

u32 next_serial() {
    static std::atomic<u32> clients_made{0};
    return clients_made++;
}

}  // namespace

Client::Client(Hardware hardware, ClientSetup setup)
    : hardware_{hardware},
      setup_{std::move(setup)},
      budget_{setup_.quota.memory},
      serial_{next_serial()},
      scans_(hardware.cores.count()) {
    hardware_.cores.watch(*this);
    ++device().counters.clients;
}

Client::~Client() {
    hardware_.cores.unwatch(*this);
    std::vector<std::unique_ptr<Qp>> withdrawn;
    for (Qp* const qp : qps.all()) withdrawn.push_back(withdraw(*qp));
    for (u32 core = 0; core < hardware_.cores.count(); ++core) {
        hardware_.cores.run_on(core, [&withdrawn, core] {
            for (const auto& qp : withdrawn) {
                if (qp->core == core) qp->leave();
            }
        });
    }
    // Only now, so that a peer meets silence rather than an access error.
    for (Region* const window : windows.all()) hardware_.backend.withdraw_region(*window);
    const std::vector<Region*> regions = mrs.all();
    for (Region* const mr : regions) hardware_.backend.withdraw_region(*mr);
    hardware_.cores.synchronize();
    Counters& counters = device().counters;
    counters.mrs -= regions.size();
    counters.cqs -= cqs.all().size();
    --counters.clients;
}

void Client::answer_doorbells(u32 core) const {
    doorbells(core).drain([this, core](u32 handle) {
        Qp* const qp = qps.find(handle);
        // A doorbell can outlive its QP.
        if (qp == nullptr) return;
        const u32 owner = qp->core.load(std::memory_order_acquire);
        if (owner == core) {
            qp->wake();
        } else if (doorbells(owner).ring(handle)) {
            hardware_.cores.wake(owner);
        }
    });
}

void Client::report(Qpn qpn, const Fault& fault) const {
    device().counters.count(fault.cause);
    if (counting && !info(fault.cause).explanation.empty() &&
        (!is_routine(fault.cause) || log::enabled(log::Level::debug)))
        explain(qpn, fault);
}

Result<> Client::permit(Call call, Qpn qpn) const {
    Injector* const injector = device().injector;
    if (injector == nullptr || qpn == Qpn::gsi || !injector->refuses(party(qpn), call)) return {};
    return fail(Cause::injected, "a call was refused on purpose, as --fault or `pvroce fault` asked");
}

Result<u32> Client::create_pd() {
    PVROCE_TRY(permit(Call::alloc_pd));
    PVROCE_LET(pd, pds.add([this](u32 handle) -> Result<std::unique_ptr<Pd>> {
        auto made = std::make_unique<Pd>(Pd{handle});
        PVROCE_TRY(hardware_.backend.add_pd(*made));
        return made;
    }));
    return pd->handle;
}

Result<> Client::destroy_pd(u32 handle) {
    PVROCE_LET(pd, pds.get(handle));
    if (pd->users != 0) return fail(Cause::object_in_use, "the PD still has {} MRs, windows, QPs or SRQs", pd->users);
    pds.remove(handle);
    return {};
}

Result<> Client::adopt(u32 pd_handle, Region& region) {
    PVROCE_TRY(permit(region.is_window() ? Call::alloc_mw : Call::reg_mr));
    PVROCE_LET(pd, pds.get(pd_handle));
    PVROCE_LET(charge, budget_.charge(sizeof(Region) + region.layout.footprint()));
    region.pd = pd;
    region.charge = std::move(charge);
    return {};
}

Result<const Region*> Client::add_region(u32 pd_handle, std::unique_ptr<Region> region) {
    PVROCE_TRY(adopt(pd_handle, *region));
    const bool is_window = region->is_window();
    PVROCE_LET(added, (is_window ? windows : mrs).add([&](u32 handle) -> Result<std::unique_ptr<Region>> {
        region->handle = handle;
        PVROCE_TRY(hardware_.backend.add_region(*region));
        return std::move(region);
    }));
    ++added->pd->users;
    if (!is_window) ++device().counters.mrs;
    return added;
}

Result<const Region*> Client::replace_mr(u32 handle, u32 pd_handle, std::unique_ptr<Region> region) {
    PVROCE_LET(old, unbound_region(mrs, handle));
    PVROCE_TRY(adopt(pd_handle, *region));
    region->handle = handle;
    PVROCE_TRY(hardware_.backend.replace_region(*old, *region));
    hardware_.cores.synchronize();
    --old->pd->users;
    ++region->pd->users;
    mrs.replace(handle, std::move(region));
    return mrs.find(handle);
}

Result<> Client::destroy_region(Handles<Region>& regions, u32 handle) {
    PVROCE_LET(region, unbound_region(regions, handle));
    hardware_.backend.withdraw_region(*region);
    hardware_.cores.synchronize();
    --region->pd->users;
    if (!region->is_window()) --device().counters.mrs;
    regions.remove(handle);
    return {};
}

Result<u32> Client::add_cq(std::unique_ptr<Cq> cq, const SignalWord& arm_word) {
    PVROCE_TRY(permit(Call::create_cq));
    PVROCE_TRY(charge_queue(budget_, *cq));
    PVROCE_LET(added, cqs.add([&](u32 handle) -> Result<std::unique_ptr<Cq>> {
        cq->handle = handle;
        cq->events = &events();
        cq->arm = &arm_word(handle, cq->memory.header());
        cq->arm->store(0);
        PVROCE_TRY(hardware_.backend.add_cq(*cq));
        return std::move(cq);
    }));
    ++device().counters.cqs;
    return added->handle;
}

Result<> Client::resize_cq(u32 handle, Cq& replacement, u32 entries) {
    PVROCE_LET(cq, cqs.get(handle));
    PVROCE_TRY(charge_queue(budget_, replacement));
    // Programs expect work that they posted just before to have completed, which locally takes two turns.
    for (int turn = 0; turn < 2; ++turn) with_queue(*cq, [] {});
    bool fits = false;
    with_queue(*cq, [&] {
        SharedRing& old = cq->ring;
        fits = !old.refresh_head() && old.tail - old.head <= entries;
        if (!fits) return;
        old.move_to(replacement.ring);
        replacement.arm->store(cq->arm->load());
        std::swap(cq->arm, replacement.arm);
    });
    if (!fits) return fail(Cause::bad_argument, "the CQ holds more than {} unpolled entries", entries);
    std::swap(cq->memory, replacement.memory);
    std::swap(cq->charge, replacement.charge);
    return {};
}

Result<> Client::destroy_cq(u32 handle) {
    PVROCE_TRY(remove_queue(cqs, handle));
    --device().counters.cqs;
    return {};
}

Result<u32> Client::add_srq(u32 pd_handle, std::unique_ptr<Srq> srq) {
    PVROCE_LET(pd, pds.get(pd_handle));
    PVROCE_TRY(permit(Call::create_srq));
    PVROCE_TRY(charge_queue(budget_, *srq));
    PVROCE_LET(added, srqs.add([&](u32 handle) -> Result<std::unique_ptr<Srq>> {
        srq->handle = handle;
        srq->pd = pd;
        PVROCE_TRY(hardware_.backend.add_srq(*srq));
        return std::move(srq);
    }));
    ++pd->users;
    return added->handle;
}

Result<> Client::resize_srq(u32 handle, Srq& replacement) {
    PVROCE_LET(srq, srqs.get(handle));
    PVROCE_TRY(charge_queue(budget_, replacement));
    const WorkQueue& fresh = replacement.queue;
    bool fits = false;
    with_queue(*srq, [&] {
        WorkQueue& old = srq->queue;
        fits = fresh.max_sges == old.max_sges && !old.refresh_tail() &&
               std::max(old.tail - old.head, srq->limit.load()) <= fresh.depth();
        if (fits) old.move_to(fresh);
    });
    if (!fits) return fail(Cause::bad_argument, "the SRQ's receives, or its limit, do not fit {} slots", fresh.depth());
    std::swap(srq->memory, replacement.memory);
    std::swap(srq->charge, replacement.charge);
    return {};
}

Result<> Client::destroy_srq(u32 handle) {
    PVROCE_LET(srq, remove_queue(srqs, handle));
    --srq->pd->users;
    return {};
}

void Client::with_queue(const SharedQueue& queue, const std::function<void()>& work) const {
    if (queue.users == 0) return work();
    hardware_.cores.run_on(queue.group->core, work);
}

void Client::lose(const mem::RamRegion& region) {
    const auto lost = [&region](const SharedQueue* queue) { return queue != nullptr && queue->memory.lies_in(region); };
    for (Cq* const cq : cqs.all()) {
        if (!lost(cq)) continue;
        with_queue(*cq, [cq] { cq->failed = true; });
        events().raise(abi::Event::cq_error, cq->handle);
    }
    for (Qp* const qp : qps.all()) {
        if (!qp->memory.lies_in(region) && !lost(qp->send_cq) && !lost(qp->recv_cq) && !lost(qp->srq)) continue;
        hardware_.cores.run_on(qp->core, [qp] { qp->fail({Cause::ring_unmapped}); });
    }
}

}  // namespace pvroce::rm

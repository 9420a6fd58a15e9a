// A client's life, and its objects other than QPs.
#include "emu/rm/context.hpp"

#include "emu/base/log.hpp"
#include "emu/rm/poller.hpp"

namespace pvroce::rm {
namespace {

template <class Queue>
Result<> charge_queue(Budget& budget, Queue& queue) {
    PVROCE_LET(charge, budget.charge(sizeof(Queue) + sizeof(AffinityGroup) + queue.memory.pages().size_bytes()));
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

Context::Context(DeviceContext device_context, ContextSetup setup)
    : device_context_{device_context},
      setup_{std::move(setup)},
      budget_{setup_.quota.memory},
      serial_{next_serial()},
      scans_(device_context.cores.count()) {
    device_context_.cores.add_client(*this);
    if (const Poller* const poller = device_context_.backend.poller()) use_core(poller->core);
    ++device().counters.clients;
}

Context::~Context() {
    device_context_.cores.remove_client(*this);
    const auto each_core = [this](const auto& visit) {
        for (CoreSet rest = cores_used_; rest != 0; rest &= rest - 1) visit(static_cast<u32>(std::countr_zero(rest)));
    };
    each_core([this](u32 core) { device_context_.cores.unwatch(*this, core); });
    std::vector<std::unique_ptr<Qp>> withdrawn;
    for (Qp* const qp : qps.all()) withdrawn.push_back(withdraw(*qp));
    each_core([&](u32 core) {
        device_context_.cores.run_on(core, [&withdrawn, core] {
            for (const auto& qp : withdrawn) {
                if (qp->core == core) qp->leave();
            }
        });
    });
    // Only now, so that a peer meets silence rather than an access error.
    for (Region* const window : windows.all()) device_context_.backend.withdraw_region(*window);
    const std::vector<Region*> regions = mrs.all();
    for (Region* const mr : regions) device_context_.backend.withdraw_region(*mr);
    if (!device_context_.cores.synchronize_with(cores_used_)) {
        for (auto& qp : withdrawn) device_context_.backend.outlast_stall(qp);
        for (Handles<Region>* const kind : {&windows, &mrs}) {
            for (const Region* const found : kind->all()) {
                std::unique_ptr<Region> region = kind->remove(found->handle);
                device_context_.backend.outlast_stall(region);
            }
        }
    }
    diag::Counters& counters = device().counters;
    counters.mrs -= regions.size();
    counters.cqs -= cqs.all().size();
    --counters.clients;
}

void Context::use_core(u32 core) {
    if ((cores_used_ >> core & 1) != 0) return;
    cores_used_ |= 1U << core;
    device_context_.cores.watch(*this, core);
}

void Context::answer_doorbells(u32 core) const {
    doorbells(core).drain([this, core](u32 handle) {
        Qp* const qp = qps.find(handle);
        // A doorbell can outlive its QP.
        if (qp == nullptr) return;
        const u32 owner = qp->core.load(std::memory_order_acquire);
        if (owner == core) {
            qp->wake();
        } else {
            ring(owner, handle);
        }
    });
}

void Context::report(Qpn qpn, const QpError& error) const {
    device().counters.count(error.cause);
    if (diag::counting && !info(error.cause).explanation.empty() &&
        (!is_routine(error.cause) || log::enabled(log::Level::debug)))
        explain(qpn, error);
}

Result<> Context::permit(diag::Call call, Qpn qpn) const {
    diag::Injector* const injector = device().injector;
    if (injector == nullptr || qpn == Qpn::gsi || !injector->refuses(endpoint(qpn), call)) return {};
    return fail(Cause::injected, "a call was refused on purpose, as --fault or `pvroce fault` asked");
}

Result<u32> Context::create_pd() {
    PVROCE_TRY(permit(diag::Call::alloc_pd));
    PVROCE_LET(pd, pds.add([this](u32 handle) -> Result<std::unique_ptr<Pd>> {
        auto made = std::make_unique<Pd>(Pd{{handle}});
        PVROCE_TRY(device_context_.backend.add_pd(*made));
        return made;
    }));
    return pd->handle;
}

Result<> Context::destroy_pd(u32 handle) {
    PVROCE_LET(pd, pds.get(handle));
    if (pd->users != 0) return fail(Cause::object_in_use, "the PD still has {} MRs, windows, QPs or SRQs", pd->users);
    pds.remove(handle);
    return {};
}

Result<> Context::adopt(u32 pd_handle, Region& region) {
    PVROCE_TRY(permit(region.is_window() ? diag::Call::alloc_mw : diag::Call::reg_mr));
    PVROCE_LET(pd, pds.get(pd_handle));
    PVROCE_LET(charge, budget_.charge(sizeof(Region) + region.layout.footprint()));
    region.pd = pd;
    region.charge = std::move(charge);
    return {};
}

Result<const Region*> Context::add_region(u32 pd_handle, std::unique_ptr<Region> region) {
    PVROCE_TRY(adopt(pd_handle, *region));
    const bool is_window = region->is_window();
    PVROCE_LET(added, (is_window ? windows : mrs).add([&](u32 handle) -> Result<std::unique_ptr<Region>> {
        region->handle = handle;
        PVROCE_TRY(device_context_.backend.add_region(*region));
        return std::move(region);
    }));
    ++added->domain().users;
    if (!is_window) ++device().counters.mrs;
    return added;
}

Result<const Region*> Context::replace_mr(u32 handle, u32 pd_handle, std::unique_ptr<Region> region) {
    PVROCE_LET(old, unbound_region(mrs, handle));
    PVROCE_TRY(adopt(pd_handle, *region));
    region->handle = handle;
    PVROCE_TRY(device_context_.backend.replace_region(*old, *region));
    --old->domain().users;
    ++region->domain().users;
    std::unique_ptr<Region> replaced = mrs.replace(handle, std::move(region));
    if (!device_context_.cores.synchronize_with(cores_used_)) device_context_.backend.outlast_stall(replaced);
    return mrs.find(handle);
}

Result<> Context::destroy_region(Handles<Region>& regions, u32 handle) {
    PVROCE_LET(region, unbound_region(regions, handle));
    device_context_.backend.withdraw_region(*region);
    const bool all_passed = device_context_.cores.synchronize_with(cores_used_);
    --region->domain().users;
    if (!region->is_window()) --device().counters.mrs;
    if (std::unique_ptr<Region> removed = regions.remove(handle); !all_passed)
        device_context_.backend.outlast_stall(removed);
    return {};
}

Result<u32> Context::add_cq(std::unique_ptr<Cq> cq, const SignalWord& arm_word) {
    PVROCE_TRY(permit(diag::Call::create_cq));
    PVROCE_TRY(charge_queue(budget_, *cq));
    PVROCE_LET(added, cqs.add([&](u32 handle) -> Result<std::unique_ptr<Cq>> {
        cq->handle = handle;
        cq->events = &events();
        cq->arm = &arm_word(handle, cq->memory.header());
        cq->arm->store(0);
        PVROCE_TRY(device_context_.backend.add_cq(*cq));
        return std::move(cq);
    }));
    ++device().counters.cqs;
    return added->handle;
}

Result<> Context::resize_cq(u32 handle, Cq& replacement, u32 entries) {
    PVROCE_LET(cq, cqs.get(handle));
    PVROCE_TRY(charge_queue(budget_, replacement));
    // Programs expect work that they posted just before to have completed, which locally takes two turns.
    for (int turn = 0; turn < 2; ++turn) with_queue(*cq, [] {});
    queue::SharedRing seen;
    bool fits = false;
    const auto look = [&] {
        fits = !cq->ring.refresh_head() && cq->ring.tail - cq->ring.head <= entries;
        seen = cq->ring;
    };
    // The entries that are there now can be many megabytes, so this thread copies them, and the core only later ones.
    with_queue(*cq, look);
    const u32 first = seen.head;
    if (fits) seen.copy_to(replacement.ring);
    if (fits) {
        with_queue(*cq, [&] {
            look();
            // A client that polls during a resize would be given its entries again.
            fits = fits && seen.head == first;
            if (!fits) return;
            cq->ring.move_to(replacement.ring);
            replacement.arm->store(cq->arm->load());
            std::swap(cq->arm, replacement.arm);
        });
    }
    if (!fits) return fail(Cause::bad_argument, "the CQ holds more than {} unpolled entries", entries);
    std::swap(cq->memory, replacement.memory);
    std::swap(cq->charge, replacement.charge);
    return {};
}

Result<> Context::destroy_cq(u32 handle) {
    PVROCE_TRY(remove_queue(cqs, handle));
    --device().counters.cqs;
    return {};
}

Result<u32> Context::add_srq(u32 pd_handle, std::unique_ptr<Srq> srq) {
    PVROCE_LET(pd, pds.get(pd_handle));
    PVROCE_TRY(permit(diag::Call::create_srq));
    PVROCE_TRY(charge_queue(budget_, *srq));
    PVROCE_LET(added, srqs.add([&](u32 handle) -> Result<std::unique_ptr<Srq>> {
        srq->handle = handle;
        srq->pd = pd;
        PVROCE_TRY(device_context_.backend.add_srq(*srq));
        return std::move(srq);
    }));
    ++pd->users;
    return added->handle;
}

Result<> Context::resize_srq(u32 handle, Srq& replacement) {
    PVROCE_LET(srq, srqs.get(handle));
    PVROCE_TRY(charge_queue(budget_, replacement));
    const queue::WorkQueue& fresh = replacement.queue;
    bool fits = false;
    with_queue(*srq, [&] {
        queue::WorkQueue& old = srq->queue;
        fits = fresh.max_sges == old.max_sges && !old.refresh_tail() &&
               std::max(old.tail - old.head, srq->limit.load()) <= fresh.depth();
        if (fits) old.move_to(fresh);
    });
    if (!fits) return fail(Cause::bad_argument, "the SRQ's receives, or its limit, do not fit {} slots", fresh.depth());
    std::swap(srq->memory, replacement.memory);
    std::swap(srq->charge, replacement.charge);
    return {};
}

Result<> Context::destroy_srq(u32 handle) {
    PVROCE_LET(srq, remove_queue(srqs, handle));
    --srq->pd->users;
    return {};
}

void Context::with_queue(const SharedQueue& queue, const std::function<void()>& work) const {
    if (queue.users == 0) return work();
    device_context_.cores.run_on(queue.group->core, work);
}

void Context::lose(const mem::RamRegion& region) {
    const auto lost = [&region](const SharedQueue* queue) { return queue != nullptr && queue->memory.lies_in(region); };
    for (Cq* const cq : cqs.all()) {
        if (!lost(cq)) continue;
        with_queue(*cq, [cq] { cq->failed = true; });
        events().raise(abi::Event::cq_error, cq->handle);
    }
    for (Qp* const qp : qps.all()) {
        if (!qp->memory.lies_in(region) && !lost(qp->send_cq) && !lost(qp->recv_cq) && !lost(qp->srq)) continue;
        device_context_.cores.run_on(qp->core, [qp] { qp->fail({Cause::ring_unmapped}); });
    }
}

}  // namespace pvroce::rm

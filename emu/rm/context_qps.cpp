// A client's QPs, and the groups that decide which core owns them.
#include "emu/base/log.hpp"
#include "emu/rm/context.hpp"
#include "emu/rm/qp_state.hpp"

namespace pvroce::rm {
namespace {

// Covers the back end's state for a busy QP with the most outstanding READs.
constexpr u64 qp_footprint = 16 * 1024;

std::vector<SharedQueue*> shared_queues(const QpSetup& setup) {
    std::vector<SharedQueue*> queues{setup.send_cq, setup.recv_cq};
    if (setup.srq != nullptr) queues.push_back(setup.srq);
    return queues;
}

u32 emptiest_core(const Cores& cores) {
    const auto load_of = [&cores](u32 core) { return std::pair{cores.is_stalled(core), cores.groups[core].load()}; };
    u32 best = 0;
    for (u32 core = 1; core < cores.count(); ++core) {
        if (load_of(core) < load_of(best)) best = core;
    }
    return best;
}

}  // namespace

std::shared_ptr<AffinityGroup> Context::new_group(u32 core) {
    auto group = std::make_shared<AffinityGroup>(device_context_.cores, core);
    use_core(core);
    return group;
}

std::shared_ptr<AffinityGroup> Context::common_group(const QpSetup& setup) {
    const std::vector<SharedQueue*> queues = shared_queues(setup);
    std::shared_ptr<AffinityGroup> largest;
    for (const SharedQueue* const queue : queues) {
        if (queue->group && (!largest || queue->group->qps.size() > largest->qps.size())) largest = queue->group;
    }
    if (!largest) {
        const Poller* const poller = device_context_.backend.poller();
        largest = new_group(poller != nullptr ? poller->core : emptiest_core(device_context_.cores));
    }
    for (SharedQueue* const queue : queues) {
        if (const std::shared_ptr<AffinityGroup> old = queue->group; old && old != largest) merge(*old, largest);
        queue->group = largest;
        largest->queues.insert(queue);
    }
    return largest;
}

void Context::merge(AffinityGroup& from, const std::shared_ptr<AffinityGroup>& into) {
    if (from.core != into->core && !from.qps.empty()) {
        // All leave before any arrives, or two cores would share a CQ for a moment.
        device_context_.cores.run_on(from.core, [&] {
            for (Qp* const qp : from.qps) qp->leave();
            for (Qp* const qp : from.qps) scan(from.core).remove(*qp);
            for (Qp* const qp : from.qps) qp->set_core(into->core);
        });
        device_context_.cores.run_on(into->core, [&] {
            for (Qp* const qp : from.qps) scan(into->core).add(*qp);
            for (Qp* const qp : from.qps) qp->wake();
        });
        // The core has to poll a client whose rings it scans.
        device_context_.cores.wake_for(*this, into->core);
    }
    for (Qp* const qp : from.qps) qp->group = into;
    for (SharedQueue* const queue : from.queues) queue->group = into;
    into->has_peers |= from.has_peers;
    into->qps.merge(from.qps);
    into->queues.merge(from.queues);
}

// Of two peers, the one on the fuller core moves, so the cores stay about even.
void Context::join_peer(Qp& qp) {
    Cores& cores = device_context_.cores;
    const std::shared_ptr<AffinityGroup> group = qp.group;
    if (std::exchange(group->has_peers, true) || cores.count() == 1 || !cores.keeps_peers_together) return;
    std::optional<u32> theirs;
    cores.run_on(qp.core, [&] { theirs = qp.peers_core(); });
    if (theirs && *theirs != group->core && cores.groups[*theirs] <= group->count && !cores.is_stalled(*theirs))
        merge(*group, new_group(*theirs));
}

Result<const Qp*> Context::add_qp(QpSetup setup, const SignalWord& status_word) {
    PVROCE_TRY(permit(diag::Call::create_qp, setup.type == abi::QpType::gsi ? Qpn::gsi : Qpn{}));
    PVROCE_LET(charge, budget_.charge(qp_footprint + setup.memory.pages().size_bytes()));
    PVROCE_LET(qp, qps.add([&](u32 handle) {
        setup.client = this;
        setup.handle = handle;
        setup.status = &status_word(handle, setup.memory.header());
        setup.group = common_group(setup);
        setup.charge = std::move(charge);
        return device_context_.backend.create_qp(std::move(setup));
    }));
    if (RingScan::covers(*qp)) {
        device_context_.cores.run_on(qp->core, [&] { scan(qp->core).add(*qp); });
        device_context_.cores.wake_for(*this, qp->core);
    }
    qp->group->qps.insert(qp);
    for (SharedQueue* const queue : shared_queues(*qp)) ++queue->users;
    ++qp->pd->users;
    ++device().counters.qps;
    return qp;
}

// A batch for each turn, so that the core's other QPs go on. The bound is for a client that keeps posting.
void Context::flush(Qp& qp) const {
    bool more = true;
    for (u32 batches = 0; more && batches <= 2 * abi::limits::queue_depth / Qp::flush_batch_size; ++batches)
        device_context_.cores.run_on(qp.core, [&] { more = qp.flush_batch(); });
}

Result<> Context::modify_qp(u32 handle, u32 mask, const abi::QpAttributes& wanted) {
    PVROCE_LET(qp, qps.get(handle));
    PVROCE_TRY(permit(diag::Call::modify_qp, qp->number));
    Refusal refusal;
    QpChange change;
    abi::QpState before{};
    bool must_flush = false;
    // The state can change on the core at any moment, so it is checked there.
    const auto apply = [&](bool may_wait) {
        before = qp->state();
        refusal = plan_change(device(), qp->type, qp->query(), mask, wanted, change);
        if (refusal) return;
        // What was posted before the send queue stopped must not run when it starts again.
        const bool leaves_sqe = before == abi::QpState::sqe && change.attributes.state == abi::QpState::rts;
        must_flush = leaves_sqe && qp->flush_batch() && may_wait;
        if (must_flush) return;
        qp->modify(change);
        if (qp->state() == abi::QpState::error) must_flush = qp->flush_batch();
    };
    device_context_.cores.run_on(qp->core, [&] { apply(true); });
    if (must_flush) {
        flush(*qp);
        if (change.attributes.state == abi::QpState::rts) device_context_.cores.run_on(qp->core, [&] { apply(false); });
    }
    if (refusal) return refusal.failure();
    if ((mask & abi::qp_mask::address) != 0) join_peer(*qp);
    PVROCE_TRY(qp->finish_modify(change));
    log::debug("{}: QP {}: {} to {}", device().name, raw(qp->number), qp_state_name(raw(before)),
               qp_state_name(raw(change.attributes.state)));
    return {};
}

Result<abi::QpAttributes> Context::query_qp(u32 handle) const {
    PVROCE_LET(qp, qps.get(handle));
    abi::QpAttributes attributes{};
    device_context_.cores.run_on(qp->core, [&] { attributes = qp->query(); });
    qp->finish_query(attributes);
    attributes.current_state = attributes.state;
    attributes.capacity = {qp->sq.depth(), qp->rq.depth(), qp->sq.max_sges, qp->rq.max_sges, qp->sq.max_inline};
    return attributes;
}

std::unique_ptr<Qp> Context::withdraw(Qp& qp) {
    for (const Gid& group : qp.multicast_groups) (void)device_context_.backend.detach(qp, group);
    device_context_.backend.withdraw_qp(qp);
    --device().counters.qps;
    return qps.remove(qp.handle);
}

Result<> Context::destroy_qp(u32 handle) {
    PVROCE_LET(found, qps.get(handle));
    if (!found->multicast_groups.empty()) return fail(Cause::object_in_use, "the QP is still in a multicast group");
    // Programs such as mckey destroy a QP straight after posting, as a card has sent by then. Give the core a turn.
    device_context_.cores.run_on(found->core, [] {});
    std::unique_ptr<Qp> qp = withdraw(*found);
    device_context_.cores.run_on(qp->core, [&] {
        qp->leave();
        scan(qp->core).remove(*qp);
    });
    const bool all_passed = device_context_.cores.synchronize_with(cores_used_);
    qp->set_status(abi::qp_status::exists, false);
    qp->group->qps.erase(qp.get());
    for (SharedQueue* const queue : shared_queues(*qp)) --queue->users;
    --qp->pd->users;
    if (!all_passed) device_context_.backend.outlast_stall(qp);
    return {};
}

Result<> Context::attach(u32 handle, const Gid& group) {
    PVROCE_LET(qp, qps.get(handle));
    if (qp->type != abi::QpType::ud) return fail(Cause::bad_argument, "only a UD QP can join a multicast group");
    if (!group.is_multicast()) return fail(Cause::bad_argument, "{} is not a multicast address", group.text());
    if (std::ranges::count(qp->multicast_groups, group) != 0) return {};
    PVROCE_TRY(device_context_.backend.attach(*qp, group));
    qp->multicast_groups.push_back(group);
    return {};
}

Result<> Context::detach(u32 handle, const Gid& group) {
    PVROCE_LET(qp, qps.get(handle));
    if (std::erase(qp->multicast_groups, group) == 0) {
        return fail(Cause::bad_argument, "the QP is not in the group {}", group.text());
    }
    return device_context_.backend.detach(*qp, group);
}

}  // namespace pvroce::rm

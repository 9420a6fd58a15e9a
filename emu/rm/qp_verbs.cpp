#include "emu/rm/qp_verbs.hpp"

#include "emu/base/log.hpp"
#include "emu/rm/qp_state.hpp"

namespace pvroce::rm {
namespace {

// Covers the back end's state for a busy QP with the most outstanding READs.
constexpr u64 qp_footprint = 16 * 1024;

}  // namespace

Result<const Qp*> QpVerbs::add(QpSetup setup, const SignalWord& status_word) {
    PVROCE_TRY(control_.permit(diag::Call::create_qp, setup.type == abi::QpType::gsi ? Qpn::gsi : Qpn{}));
    PVROCE_LET(charge, control_.budget.charge(qp_footprint + setup.memory.pages().size_bytes()));
    PVROCE_LET(qp, qps_.add([&](u32 handle) {
        setup.client = &control_.context;
        setup.handle = handle;
        setup.status = &status_word(handle, setup.memory.header());
        setup.group = placement_.group_for(setup);
        setup.charge = std::move(charge);
        return control_.backend.create_qp(std::move(setup));
    }));
    placement_.add(*qp);
    ++qp->pd->users;
    ++control_.counters().qps;
    return qp;
}

// Flushes one batch in each turn, so that the core's other QPs go on. Without the bound, a client that kept posting
// would keep this thread here for ever.
void QpVerbs::flush(Qp& qp) const {
    bool more = true;
    for (u32 batches = 0; more && batches <= 2 * abi::limits::queue_depth / Qp::flush_batch_size; ++batches)
        control_.cores.run_on(qp.core, [&] { more = qp.flush_batch(); });
}

// A peer may be in the middle of a copy that the QP no longer allows.
void QpVerbs::settle(Qpn qpn) const {
    if (const auto& exports = control_.context.exports()) exports->settle(qpn);
}

Result<PairGrant> QpVerbs::pair(u32 handle) const {
    PVROCE_LET(qp, qps_.get(handle));
    std::optional<PairGrant> grant =
        control_.context.exports() ? control_.backend.pair(*qp, control_.cores) : std::nullopt;
    if (grant) return std::move(*grant);
    // The library asks without knowing where the peer is, so this is no mistake.
    return Failure{Error{Cause::none, EOPNOTSUPP, "the QP's peer is no host program of this user and this daemon"}};
}

Result<> QpVerbs::modify(u32 handle, u32 mask, const abi::QpAttributes& wanted) {
    PVROCE_LET(qp, qps_.get(handle));
    PVROCE_TRY(control_.permit(diag::Call::modify_qp, qp->number));
    if ((mask & abi::qp_mask::path_mtu) != 0 && wanted.address.dmac == udp_gateway &&
        wanted.path_mtu > abi::mtu_code(control_.context.active_mtu())) {
        return fail(Cause::bad_qp_attribute, "path_mtu is too large for the link to {}: the port's active_mtu is {}",
                    wanted.address.dgid.text(), control_.context.active_mtu());
    }
    Refusal refusal;
    QpChange change;
    abi::QpState before{};
    bool must_flush = false;
    // The state can change on the core at any moment, so it is checked there.
    const auto apply = [&](bool may_wait) {
        before = qp->state();
        qp->catch_up();
        refusal = plan_change(control_.context.device(), qp->type, qp->query(), mask, wanted, change);
        if (refusal) return;
        // What was posted before the send queue stopped must not run when it starts again.
        const bool leaves_sqe = before == abi::QpState::sqe && change.attributes.state == abi::QpState::rts;
        must_flush = leaves_sqe && qp->flush_batch() && may_wait;
        if (must_flush) return;
        qp->modify(change);
        if (qp->state() == abi::QpState::error) must_flush = qp->flush_batch();
    };
    control_.cores.run_on(qp->core, [&] { apply(true); });
    if (must_flush) {
        flush(*qp);
        if (change.attributes.state == abi::QpState::rts) control_.cores.run_on(qp->core, [&] { apply(false); });
    }
    if (refusal) return refusal.failure();
    settle(qp->number);
    if ((mask & abi::qp_mask::address) != 0) placement_.join_peer(*qp);
    PVROCE_TRY(qp->finish_modify(change));
    log::debug("{}: QP {}: {} to {}", control_.context.device().name, raw(qp->number), qp_state_name(raw(before)),
               qp_state_name(raw(change.attributes.state)));
    return {};
}

Result<abi::QpAttributes> QpVerbs::query(u32 handle) const {
    PVROCE_LET(qp, qps_.get(handle));
    abi::QpAttributes attributes{};
    control_.cores.run_on(qp->core, [&] {
        qp->catch_up();
        attributes = qp->query();
    });
    qp->finish_query(attributes);
    attributes.current_state = attributes.state;
    attributes.capacity = {qp->sq.depth(), qp->rq.depth(), qp->sq.max_sges, qp->rq.max_sges, qp->sq.max_inline};
    return attributes;
}

std::unique_ptr<Qp> QpVerbs::withdraw(Qp& qp) {
    for (const Gid& group : qp.multicast_groups) (void)control_.backend.detach(qp, group);
    control_.backend.withdraw_qp(qp);
    --control_.counters().qps;
    return qps_.remove(qp.handle);
}

Result<> QpVerbs::destroy(u32 handle) {
    PVROCE_LET(found, qps_.get(handle));
    if (!found->multicast_groups.empty()) return fail(Cause::object_in_use, "the QP is still in a multicast group");
    // Programs such as mckey destroy a QP straight after posting, as a card has sent by then. Give the core a turn.
    bool has_work = false;
    control_.cores.run_on(found->core, [&] { has_work = found->recall(); });
    if (has_work) control_.cores.run_on(found->core, [] {});
    std::unique_ptr<Qp> qp = withdraw(*found);
    control_.cores.run_on(qp->core, [&] {
        qp->leave();
        control_.context.scan(qp->core).remove(*qp);
    });
    const bool all_passed = control_.cores.synchronize();
    qp->set_status(abi::qp_status::exists, false);
    Placement::remove(*qp);
    --qp->pd->users;
    const Qpn number = qp->number;
    all_passed ? qp.reset() : control_.backend.outlast_stall(qp);
    settle(number);
    return {};
}

Result<> QpVerbs::attach(u32 handle, const Gid& group) {
    PVROCE_LET(qp, qps_.get(handle));
    if (qp->type != abi::QpType::ud) return fail(Cause::bad_argument, "only a UD QP can join a multicast group");
    if (!group.is_multicast()) return fail(Cause::bad_argument, "{} is not a multicast address", group.text());
    if (std::ranges::count(qp->multicast_groups, group) != 0) return {};
    PVROCE_TRY(control_.backend.attach(*qp, group));
    qp->multicast_groups.push_back(group);
    return {};
}

Result<> QpVerbs::detach(u32 handle, const Gid& group) {
    PVROCE_LET(qp, qps_.get(handle));
    if (std::erase(qp->multicast_groups, group) == 0) {
        return fail(Cause::bad_argument, "the QP is not in the group {}", group.text());
    }
    return control_.backend.detach(*qp, group);
}

void QpVerbs::fail_rings_in(const mem::RamRegion& ram) const {
    const auto lost = [&ram](const SharedQueue* queue) { return queue != nullptr && queue->memory.lies_in(ram); };
    for (Qp* const qp : qps_.all()) {
        if (!qp->memory.lies_in(ram) && !lost(qp->send_cq) && !lost(qp->recv_cq) && !lost(qp->srq)) continue;
        control_.cores.run_on(qp->core, [qp] { qp->fail({Cause::ring_unmapped}); });
    }
}

std::vector<std::unique_ptr<Qp>> QpVerbs::withdraw_all() {
    // A program may exit straight after posting, so what its library left unfinished gets a turn.
    if (control_.context.exports()) {
        control_.cores.each_used([this, all = qps_.all()](u32 core) {
            bool has_work = false;
            control_.cores.run_on(core, [&] {
                for (Qp* const qp : all) has_work |= qp->core == core && qp->recall();
            });
            if (has_work) control_.cores.run_on(core, [] {});
        });
    }
    std::vector<std::unique_ptr<Qp>> withdrawn;
    for (Qp* const qp : qps_.all()) withdrawn.push_back(withdraw(*qp));
    control_.cores.each_used([&](u32 core) {
        control_.cores.run_on(core, [&withdrawn, core] {
            for (const auto& qp : withdrawn) {
                if (qp->core == core) qp->leave();
            }
        });
    });
    return withdrawn;
}

}  // namespace pvroce::rm

#include "client/verbs/pairs.hpp"

#include <sys/prctl.h>

#include "client/memory/process_maps.hpp"
#include "client/preload/tracer.hpp"
#include "client/verbs/queues.hpp"

namespace pvroce::client {
namespace {

constexpr std::size_t most_early_pairs = 16;
// Each costs a command, and a program whose peers are on other machines would meet nothing else.
constexpr u32 most_early_refusals = 64;
constexpr u32 uses_of_a_busy_qp = 64;
constexpr u32 uses_between_looks = 8;

}  // namespace

void Pairs::describe(abi::host::OpenContext& request) {
    const char* const path = std::getenv("PVROCE_PATH");
    request.needs_frames = path != nullptr && std::string_view{path} == "wire" ? 1 : 0;
    is_offered_ = request.needs_frames == 0 && prctl(PR_GET_DUMPABLE) == 1;
    request.pid = is_offered_ ? getpid() : 0;
}

void Pairs::on_connected(Qp& qp, u32 peer_number) {
    qp.peer_number = peer_number;
    qp.wants_pair = is_offered_;
    qp.uses = 0;
    std::unique_lock lock{lock_};
    if (!is_offered_ || all_.size() >= most_early_pairs || refusals_ >= most_early_refusals) return;
    lock.unlock();
    Extras extras;
    const auto grant = context_.link.call(abi::host::OpenPair{qp.qp_base.handle}, &extras);
    if (!grant) return (void)++refusals_;
    lock.lock();
    adopt(qp, *grant, extras.reply_fds);
    qp.wants_pair = false;
    lock.unlock();
    if (direct::PairedQp* const paired = qp.paired) {
        Cq& cq = Cq::of(qp.qp_base.recv_cq);
        const std::lock_guard cq_lock{cq.lock};
        cq.list(paired->receiver);
    }
}

void Pairs::on_use(Qp& qp) {
    const u32 uses = qp.uses.fetch_add(1, std::memory_order_relaxed);
    if (uses < uses_of_a_busy_qp || uses % uses_between_looks != 0 || context_.link.is_inherited()) return;
    context_.link.collect_answers();
    const std::lock_guard lock{lock_};
    if (asking_ != nullptr || !qp.wants_pair) return;
    if (all_.size() >= direct::most_pairs) return (void)(qp.wants_pair = false);
    const auto on_answer = [this, request = ++requests_](const abi::Response& response, const std::vector<Fd>& files) {
        const std::lock_guard answer_lock{lock_};
        if (request != requests_ || asking_ == nullptr) return;
        Qp& asker = *std::exchange(asking_, nullptr);
        if (response.error == 0) adopt(asker, load<direct::Grant>(response.body.data()), files);
        asker.wants_pair = false;
    };
    if (context_.link.ask(abi::Request::of(abi::host::OpenPair{qp.qp_base.handle}), {}, on_answer)) asking_ = &qp;
}

void Pairs::adopt(Qp& qp, const direct::Grant& grant, const std::vector<Fd>& files) {
    if (files.size() != abi::host::OpenPair::fds) return;
    const ibv_qp& base = qp.qp_base;
    const direct::QpView view{.handle = base.handle,
                              .peer_number = qp.peer_number,
                              .type = static_cast<abi::QpType>(base.qp_type),
                              .signal_all = qp.signal_all,
                              .pd = base.pd->handle,
                              .rq_pd = base.srq != nullptr ? base.srq->pd->handle : base.pd->handle,
                              .has_srq = base.srq != nullptr,
                              .header = context_.at(qp.place),
                              .sq = qp.sq,
                              .rq = base.srq != nullptr ? static_cast<Srq*>(base.srq)->ring : qp.rq,
                              .send_cq = Cq::of(base.send_cq),
                              .recv_cq = Cq::of(base.recv_cq)};
    std::shared_ptr<direct::PairedQp> paired = direct::PairedQp::create(*this, view, grant, numbers_of(files), tables_);
    if (!paired) return;
    admit_peers();
    qp.paired = paired.get();
    all_.push_back(std::move(paired));
}

void Pairs::leave(Qp& qp) {
    if (!qp.wants_pair && qp.paired == nullptr) return;
    std::shared_ptr<direct::PairedQp> paired;
    {
        // A post holds the first lock, and the poll of a receive the second, while they use the pointer.
        const std::lock_guard sq_lock{qp.sq.lock};
        const std::lock_guard cq_lock{Cq::of(qp.qp_base.recv_cq).lock};
        const std::lock_guard lock{lock_};
        if (asking_ == &qp) asking_ = nullptr;
        qp.wants_pair = false;
        const auto found = std::ranges::find(all_, qp.paired.exchange(nullptr), &decltype(paired)::get);
        if (found == all_.end()) return;
        paired = std::move(*found);
        all_.erase(found);
    }
    paired->leave_cqs();
}

void Pairs::await_passes() {
    std::unique_lock lock{lock_};
    const auto all = all_;
    lock.unlock();
    for (const auto& paired : all) paired->await_passes();
}

void Pairs::disown() {
    is_offered_ = false;
    std::construct_at(&all_);
    std::construct_at(&tables_);
}

void Pairs::ring_doorbell(u32 qp_handle) {
    context_.ring(qp_handle, context_.queue_memory.qp_status(qp_handle).load());
}

bool Pairs::can_touch(const direct::Memory& memory, u64 address, u64 length, bool writes) {
    const auto probe = [writes](u64 page) { return is_accessible(page, 1, writes); };
    return unmapped_pages.still_accessible(address, length, memory.registered_at, probe, writes);
}

}  // namespace pvroce::client

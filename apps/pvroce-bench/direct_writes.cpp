#include "apps/pvroce-bench/direct_writes.hpp"

namespace pvroce::apps {
namespace {

Gid first_ipv4_address(offload::Card& card) {
    for (const ibv_gid_entry& entry : harness::or_throw(card.gids())) {
        if (const auto gid = load<Gid>(entry.gid.raw); gid.is_ipv4()) return gid;
    }
    throw std::runtime_error{card.name + " has no IPv4 address: give its interface one"};
}

}  // namespace

DirectWrites::DirectWrites(harness::WorkloadOptions& options)
    : card_{harness::or_throw(offload::Card::open(options.card))} {
    options.card_address = first_ipv4_address(*card_);
    options.mtu = std::min(options.mtu, abi::mtu_bytes(harness::or_throw(card_->query_port()).active_mtu));
    options.naps = true;
    options_ = options;
    ibv_context* const context = card_->context.get();
    pd_ = harness::or_throw(card_->make("a PD", [&] { return ibv_alloc_pd(context); }, ibv_dealloc_pd));
    const auto entries = static_cast<int>(2 * options.depth);
    cq_ = harness::or_throw(
        card_->make("a CQ", [&] { return ibv_create_cq(context, entries, nullptr, nullptr, 0); }, ibv_destroy_cq));
    for (const std::size_t end : {0, 1}) {
        memory_[end] = harness::or_throw(Mapping::zeros(options.size));
        const auto pin = [&] { return ibv_reg_mr(pd_.get(), memory_[end].data(), options.size, harness::all_access); };
        mrs_[end] = harness::or_throw(card_->make("an MR", pin, ibv_dereg_mr));
        ibv_qp_init_attr shape{nullptr, cq_.get(), cq_.get(), nullptr, {options.depth, 1, 1, 1, 0}, IBV_QPT_RC};
        qps_[end] =
            harness::or_throw(card_->make("a QP", [&] { return ibv_create_qp(pd_.get(), &shape); }, ibv_destroy_qp));
    }
    connect(qps_[0].get(), qps_[1].get());
    connect(qps_[1].get(), qps_[0].get());
}

void DirectWrites::connect(ibv_qp* qp, const ibv_qp* peer) {
    abi::QpAttributes wanted = harness::attributes_towards({}, options_.card_address, Qpn{peer->qp_num});
    wanted.path_mtu = abi::mtu_code(options_.mtu);
    wanted.max_rd_atomic = wanted.max_dest_rd_atomic = 1;
    ibv_qp_attr attributes = offload::card_attributes(wanted);
    attributes.ah_attr = harness::or_throw(card_->path(options_.card_address, wanted.address));
    for (const auto& [state, mask] : steps_to_rts(abi::QpType::rc)) {
        attributes.qp_state = static_cast<ibv_qp_state>(state);
        harness::or_throw(card_->call(
            "a QP's change", [&, bits = mask] { return ibv_modify_qp(qp, &attributes, static_cast<int>(bits)); }));
    }
}

// `count` is a multiple of the signal interval.
void DirectWrites::post(u32 count) {
    ibv_sge source{reinterpret_cast<u64>(memory_[0].data()), options_.size, mrs_[0]->lkey};
    std::vector<ibv_send_wr> requests(count, {.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE});
    for (u32 i = 0; i < count; ++i) {
        requests[i].next = i + 1 < count ? &requests[i + 1] : nullptr;
        requests[i].send_flags = (i + 1) % options_.signal_interval() == 0 ? IBV_SEND_SIGNALED : 0;
        requests[i].wr.rdma = {reinterpret_cast<u64>(memory_[1].data()), mrs_[1]->rkey};
    }
    ibv_send_wr* refused = nullptr;
    if (ibv_post_send(qps_[0].get(), requests.data(), &refused) != 0)
        throw std::runtime_error{"the card refused a WRITE"};
}

double DirectWrites::run(Duration duration) {
    const Time start = Clock::now();
    u64 posted = 0;
    u64 completed = 0;
    for (bool posting = true; posting || completed != posted; posting = Clock::now() - start < duration) {
        if (const auto room = static_cast<u32>(options_.depth - (posted - completed)); posting && room != 0) {
            post(room);
            posted += room;
        }
        std::array<ibv_wc, 64> entries{};
        const int count = ibv_poll_cq(cq_.get(), entries.size(), entries.data());
        if (count < 0 || std::ranges::any_of(entries, &ibv_wc::status))
            throw std::runtime_error{"a direct WRITE failed"};
        completed += count * options_.signal_interval();
        if (count == 0) harness::nap();
    }
    return static_cast<double>(completed) / std::chrono::duration<double>{Clock::now() - start}.count();
}

}  // namespace pvroce::apps

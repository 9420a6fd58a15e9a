// A workload's WRITEs posted straight to a card, which is what an offloaded device is measured against.
#pragma once

#include "emu/offload/card.hpp"
#include "harness/workload.hpp"

namespace pvroce::apps {

class DirectWrites {
public:
    // It fills in the card's address, and lowers the MTU to the card's. Its calls throw if the card refuses them.
    explicit DirectWrites(harness::WorkloadOptions& options);

    // Gives messages a second.
    double run(Duration duration);

private:
    void connect(ibv_qp* qp, const ibv_qp* peer);
    void post(u32 count);

    std::unique_ptr<offload::Card> card_;
    harness::WorkloadOptions options_;
    std::array<Mapping, 2> memory_;
    offload::Tracked<ibv_pd> pd_;
    offload::Tracked<ibv_cq> cq_;
    // The requester's, and the responder's.
    std::array<offload::Tracked<ibv_mr>, 2> mrs_;
    std::array<offload::Tracked<ibv_qp>, 2> qps_;
};

}  // namespace pvroce::apps

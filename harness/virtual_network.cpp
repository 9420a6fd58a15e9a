#include "harness/virtual_network.hpp"

namespace pvroce::harness {

void VirtualNetwork::pass(Duration duration) {
    constexpr u32 most_turns_at_one_time = 100'000;
    const Time end = now + duration;
    for (u32 turns = 0;; ++turns) {
        if (turns == most_turns_at_one_time) throw std::runtime_error{"a hang: the transport never comes to rest"};
        turn();
        const Time next = engine.has_work() ? now : std::min(engine.deadline(), delayed_.deadline());
        if (next > end) break;
        if (next > now) turns = 0;
        now = std::max(now, next);
    }
    now = end;
}

void VirtualNetwork::turn() {
    begin_turn();
    arrivals_.clear();
    while (arrivals_.size() < roce::tunables::burst && delayed_.deadline() <= now)
        receive(arrivals_.emplace_back(delayed_.pop()).frame);
    engine.end_receiving();
    for (const roce::TxBatch::Frame& sent : transmit()) {
        const Bytes frame{sent.descriptor.frame, sent.descriptor.size};
        diag::Verdict verdict{.due = now};
        for (diag::FaultRule& rule : faults) rule.judge(frame, verdict);
        if (delayed_.admit(frame, verdict)) receive(frame);
    }
    engine.end_receiving();
    engine.end_turn();
}

}  // namespace pvroce::harness

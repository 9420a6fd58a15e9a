// The verbs on one context's CQs and SRQs.
#pragma once

#include "emu/rm/control_path.hpp"

namespace pvroce::rm {

class QueueVerbs {
public:
    QueueVerbs(ControlPath& control, const Handles<Pd>& pds, const Quota& quota)
        : control_{control}, pds_{pds}, cqs_{"CQ", quota.cqs}, srqs_{"SRQ", quota.srqs} {}

    [[nodiscard]] const Handles<Cq>& cqs() const { return cqs_; }
    [[nodiscard]] const Handles<Srq>& srqs() const { return srqs_; }

    // The caller has set the memory and the ring of each queue that it gives to these.
    Result<u32> add_cq(std::unique_ptr<Cq> cq, const SignalWord& arm_word);
    // Takes the memory, ring and arm word of `replacement`, unless more than `entries` are unpolled.
    Result<> resize_cq(u32 handle, Cq& replacement, u32 entries);
    Result<> destroy_cq(u32 handle);

    Result<u32> add_srq(u32 pd_handle, std::unique_ptr<Srq> srq);
    Result<> resize_srq(u32 handle, Srq& replacement);
    Result<> arm_srq(Srq& srq, u32 limit) const;
    [[nodiscard]] Result<abi::SrqAttributes> query_srq(u32 handle) const;
    Result<> destroy_srq(u32 handle);

    // Fails the CQs whose rings are there.
    void fail_rings_in(const mem::RamRegion& ram) const;

private:
    // Runs `work` on the core that owns the queue, or on this thread if no QP uses it.
    void with_queue(const SharedQueue& queue, const std::function<void()>& work) const;

    ControlPath& control_;
    const Handles<Pd>& pds_;
    Handles<Cq> cqs_;
    Handles<Srq> srqs_;
};

}  // namespace pvroce::rm

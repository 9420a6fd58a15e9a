// A context with all of its objects, and the verbs that make and destroy them.
#pragma once

#include "emu/rm/qp_verbs.hpp"
#include "emu/rm/queue_verbs.hpp"
#include "emu/rm/region_verbs.hpp"

namespace pvroce::rm {

// One thread at a time uses it, and never a poll core. A destroy returns only when no core can touch the object, and so
// does the destructor.
class Resources {
public:
    Resources(DeviceContext device_context, const ContextSetup& setup);
    Resources(const Resources&) = delete;
    Resources& operator=(const Resources&) = delete;
    ~Resources();

    [[nodiscard]] Context& context() { return context_; }
    [[nodiscard]] const Context& context() const { return context_; }
    [[nodiscard]] const CoreAccess& cores() const { return control_.cores; }

    // Fails every CQ and QP that has a ring in guest RAM which is about to be unmapped.
    void fail_rings_in(const mem::RamRegion& ram) const;

private:
    Cores& all_cores_;
    // QpVerbs changes this table, and the cores read it through the context.
    Handles<Qp> qp_handles_;
    Context context_;
    // It outlives the objects, which hold charges on its budget.
    ControlPath control_;

public:
    RegionVerbs regions;
    QueueVerbs queues;
    QpVerbs qps;
};

}  // namespace pvroce::rm

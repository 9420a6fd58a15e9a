// Puts the faults and captures that `pvroce` asks for in force, and takes them away again. For the control thread.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <random>

#include "emu/base/event_loop.hpp"
#include "pmd/data_plane.hpp"

namespace pvroce::daemon {

class InstrumentManager {
public:
    // Each lasts until it is destroyed.
    class ActiveFault;
    class ActiveCapture;

    // `on_change` follows each start and end of a fault.
    InstrumentManager(EventLoop& loop, pmd::DataPlane& plane, Task on_change)
        : loop_{loop}, plane_{plane}, on_change_{std::move(on_change)} {}

    // Never 0, nor likely to be one that an earlier daemon gave out.
    u32 new_run();
    // Without a run, these cover all traffic.
    std::shared_ptr<ActiveFault> start_fault(diag::FaultSpec spec, u32 run);
    // Also gives the memory that the frames go to.
    Result<std::shared_ptr<ActiveCapture>> start_capture(u32 run, Fd& memory);
    [[nodiscard]] u32 capture_lanes() const { return plane_.count() + 1; }

    // Takes a frame that is not RoCE.
    void record(ConstBytes frame) const;
    [[nodiscard]] nlohmann::json describe_faults() const;

private:
    EventLoop& loop_;
    pmd::DataPlane& plane_;
    Task on_change_;
    u32 last_run_ = std::random_device{}();
};

}  // namespace pvroce::daemon

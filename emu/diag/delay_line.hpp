// Copies of the frames that faults have held up, until they are due.
#pragma once

#include <map>
#include <vector>

#include "emu/abi/host/capture.hpp"
#include "emu/diag/fault_rule.hpp"

namespace pvroce::diag {

class DelayLine {
public:
    static constexpr std::size_t capacity = 16'384;

    struct Held {
        std::vector<u8> frame;
        u32 notes;
        // The sender's station, or 0 for the uplink.
        u32 device;
        abi::Runs runs;
    };

    // Carries out a verdict, and returns whether the frame goes on now. One that finds no room is dropped.
    bool admit(ConstBytes frame, Verdict& verdict, u32 device = 0, const abi::Runs& runs = {}) {
        namespace note = abi::capture::note;
        const u32 copies =
            ((verdict.notes & note::delayed) != 0 ? 1 : 0) + ((verdict.notes & note::duplicated) != 0 ? 1 : 0);
        if (held_.size() + copies > capacity) verdict.notes |= note::dropped;
        if ((verdict.notes & note::dropped) != 0) return false;
        for (u32 copy = 0; copy < copies; ++copy)
            held_.emplace(verdict.due, Held{{frame.begin(), frame.end()}, verdict.notes, device, runs});
        return (verdict.notes & note::delayed) == 0;
    }

    [[nodiscard]] Time deadline() const { return held_.empty() ? never : held_.begin()->first; }
    Held pop() { return std::move(held_.extract(held_.begin()).mapped()); }

private:
    std::multimap<Time, Held> held_;
};

}  // namespace pvroce::diag

// Virtual nodes joined by the daemon's own faults.
#pragma once

#include <deque>

#include "emu/diag/delay_line.hpp"
#include "harness/virtual_core.hpp"

namespace pvroce::harness {

class VirtualNetwork : public VirtualCore {
public:
    // Throws if the transport never lets time go on.
    void pass(Duration duration);
    [[nodiscard]] bool is_silent() const { return delayed_.deadline() == never; }

    // Every frame passes each of them.
    std::deque<diag::FaultRule> faults;

private:
    void turn();

    diag::DelayLine delayed_;
    std::vector<diag::DelayLine::Held> arrivals_;
};

}  // namespace pvroce::harness

// Virtual nodes joined by the daemon's own faults.
#pragma once

#include <deque>

#include "apps/pvroce-bench/virtual_core.hpp"
#include "pmd/delay_line.hpp"

namespace pvroce::apps {

class VirtualNetwork : public VirtualCore {
public:
    // Throws if the transport never lets time go on.
    void pass(Duration duration);
    [[nodiscard]] bool is_silent() const { return delayed_.deadline() == never; }

    // Every frame passes each of them.
    std::deque<pmd::FaultRule> faults;

private:
    void turn();

    pmd::DelayLine delayed_;
    std::vector<pmd::DelayLine::Held> arrivals_;
};

}  // namespace pvroce::apps

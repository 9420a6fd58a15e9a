// Keeps a client or a peer from flooding a log or a queue.
#pragma once

#include <algorithm>

#include "emu/base/types.hpp"

namespace pvroce {

// Allows a burst, and then one in each interval.
class RateLimit {
public:
    // For the lines of a log: 20 at once, and then two a second.
    RateLimit() = default;
    RateLimit(int burst, Duration interval) : burst_{burst}, interval_{interval} {}

    bool allow(Time now = Clock::now()) {
        const Time due = std::max(due_, now - burst_ * interval_) + interval_;
        if (due > now) return false;
        due_ = due;
        return true;
    }

private:
    int burst_ = 20;
    Duration interval_ = std::chrono::milliseconds{500};
    Time due_ = Time::min();
};

}  // namespace pvroce

// Keeps a client from flooding a log.
#pragma once

#include <algorithm>

#include "emu/base/types.hpp"

namespace pvroce {

// Allows a burst of 20 lines, and then two a second.
class RateLimit {
public:
    bool allow(Time now = Clock::now()) {
        const Time due = std::max(due_, now - burst * interval) + interval;
        if (due > now) return false;
        due_ = due;
        return true;
    }

private:
    static constexpr int burst = 20;
    static constexpr std::chrono::milliseconds interval{500};

    Time due_ = Time::min();
};

}  // namespace pvroce

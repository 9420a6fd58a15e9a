// Whether a poll core with nothing to do spins or sleeps.
#pragma once

#include "emu/base/fd.hpp"
#include "emu/base/types.hpp"

namespace pvroce::pmd {

enum class Idle { automatic, poll, sleep };

class IdlePolicy {
public:
    // A pinned core counts the machine's CPUs; any other, those that it may run on.
    IdlePolicy(Idle mode, bool pinned);
    // `load_file` has the format of /proc/loadavg.
    IdlePolicy(Idle mode, Fd load_file, long cpus);

    // `last_stream` is when a burst of a stream last passed through a port.
    bool should_sleep(Time now, Time last_work, Time last_stream);

private:
    [[nodiscard]] bool has_cpu_to_spare() const;

    Idle mode_;
    Fd load_file_;
    long cpus_;
    Time next_sample_;
    bool spinning_is_free_ = false;
};

}  // namespace pvroce::pmd

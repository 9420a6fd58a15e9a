// The data path of a back end that is not driven by packets. One core runs it, and owns all of the device's queues.
#pragma once

#include "emu/base/types.hpp"

namespace pvroce::rm {

class Context;

class Poller {
public:
    explicit Poller(u32 home) : core{home} {}
    virtual ~Poller() = default;

    // Null when the client has gone.
    virtual void serve(Context* client) = 0;
    // Returns whether there was work.
    virtual bool poll(Time now) = 0;
    // Prepares for the core's sleep, unless it returns false.
    virtual bool rest() = 0;
    // When this becomes readable, the core calls notice().
    [[nodiscard]] virtual int wakeup_fd() const = 0;
    virtual void notice() = 0;

    const u32 core;
};

}  // namespace pvroce::rm

// A back end's data path on one poll core. The core knows nothing else of any back end.
#pragma once

#include "emu/base/types.hpp"

namespace pvroce::rm {

// Only its core calls it. Every core has one for the software back end, and one more for each offloaded device.
class Poller {
public:
    // What decides whether a core whose turn found no work goes on, yields its CPU or sleeps.
    struct IdleState {
        // The next turn has something to do.
        bool has_work = false;
        // It waits for another core, which is likely to catch up at any moment.
        bool is_held_up = false;
        // When a burst of a stream last passed through a port.
        Time last_stream;
    };

    virtual ~Poller() = default;

    // A turn calls this, then answers doorbells, which wakes QPs, and then calls poll().
    virtual void begin_turn(Time now) = 0;
    // Does a bounded amount of work, publishes its completions, and returns whether there was any.
    virtual bool poll() = 0;
    // Follows work that the control path has run on the core, which may have added completions.
    virtual void publish_completions() = 0;

    [[nodiscard]] virtual IdleState idle_state() const { return {}; }
    // Arms whatever has to wake the core. Returns false if that found work, and the core then stays awake.
    virtual bool prepare_to_sleep() { return true; }
    // Whether another thread has left it work. The core asks after it has said that it sleeps, so none is missed.
    [[nodiscard]] virtual bool has_mail() const { return false; }
    // When its next timer is due.
    [[nodiscard]] virtual Time deadline() { return never; }
    // Whether work can arrive that will not wake the core, which then sleeps only briefly.
    [[nodiscard]] virtual bool must_poll() const { return false; }

    // When this descriptor becomes readable, the core wakes and calls on_wakeup(). It is -1 if there is none.
    [[nodiscard]] virtual int wakeup_fd() const = 0;
    virtual void on_wakeup() {}
    // Whether poll() misses some work until on_wakeup() has run. If so, a busy core checks the descriptor too.
    [[nodiscard]] virtual bool needs_wakeups_while_busy() const { return false; }
};

// For a back end whose poller comes and goes. Both are for work that Cores::run_on() runs on that core.
class PollerRegistry {
public:
    virtual ~PollerRegistry() = default;
    virtual void add_poller(Poller& poller, u32 core) = 0;
    virtual void remove_poller(Poller& poller, u32 core) = 0;
};

}  // namespace pvroce::rm

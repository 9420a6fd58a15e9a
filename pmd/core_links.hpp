// One core's queues to the other cores. Frames wait here until the turn ends, and longer if an inbox is full.
#pragma once

#include "pmd/fabric.hpp"

namespace pvroce::pmd {

class CoreLinks {
public:
    explicit CoreLinks(Fabric& fabric);

    // Takes a reference to the delivery's frame, if it has one. Returns false if there is no room for that.
    bool push(u32 core, const Mailbox::Delivery& delivery);
    // Moves what waits to the inboxes, as far as they have room, and returns whether anything moved.
    bool hand_over(Time now) { return has_waiting_ && hand_over_all(now); }

    [[nodiscard]] bool has_waiting() const { return has_waiting_; }
    [[nodiscard]] std::size_t waiting_for(u32 core) const { return links_[core].waiting.size(); }
    // After hand_over(): the egresses whose QPs have to wait, with a bit for each.
    [[nodiscard]] u64 full_egresses(Time now) const;
    // Whether frames that cannot be held back one QP at a time, as those from the uplink cannot, all have to wait.
    [[nodiscard]] bool pushes_back(Time now) const;

private:
    struct Link {
        std::vector<Mailbox::Delivery> waiting;
        // When the core last took any of them.
        Time stuck_since = never;
    };

    bool hand_over_all(Time now);
    [[nodiscard]] bool has_been_stuck_only_after(Time time) const;

    Fabric& fabric_;
    std::vector<Link> links_;
    bool has_waiting_ = false;
};

}  // namespace pvroce::pmd

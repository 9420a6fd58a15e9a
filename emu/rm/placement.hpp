// Decides which poll core owns each of one context's QPs. QPs that share a CQ or an SRQ form an affinity group, which
// is always on one core, so that no queue needs a lock.
#pragma once

#include "emu/rm/control_path.hpp"

namespace pvroce::rm {

class Placement {
public:
    Placement(ControlPath& control, Cores& cores) : control_{control}, cores_{cores} {}

    // The group for a QP that is about to be made. If its queues are in several groups, those are merged.
    std::shared_ptr<AffinityGroup> group_for(const QpSetup& setup);
    // Makes a new QP a member of its group, and a user of its queues.
    void add(Qp& qp) const;
    // Undoes that, once no core can touch the QP.
    static void remove(Qp& qp);

    // For a QP that has been given an address. A frame costs far more between two cores' caches than within one, so at
    // its first connection a group may move to the core of the peer.
    void join_peer(Qp& qp);

private:
    [[nodiscard]] u32 least_loaded_core() const;
    std::shared_ptr<AffinityGroup> new_group(u32 core);
    void merge(AffinityGroup& from, const std::shared_ptr<AffinityGroup>& into) const;
    void move(const std::unordered_set<Qp*>& qps, u32 from, u32 to) const;

    ControlPath& control_;
    // Only for their number and their load. Work goes to them through `control_`.
    Cores& cores_;
};

}  // namespace pvroce::rm

// Makes the pair for two connected QPs of host programs, when either asks for it.
#pragma once

#include <boost/intrusive/list.hpp>

#include "emu/direct/end.hpp"
#include "emu/rm/backend.hpp"

namespace pvroce::roce {

class QueuePair;

// What a QP keeps while it is in a pair.
struct Pairing : boost::intrusive::list_base_hook<> {
    Pairing(QueuePair& owner, const std::shared_ptr<pvroce::direct::Pair>& pair, u32 side);

    QueuePair& qp;
    pvroce::direct::End end;
    // The next PSN, when the QP last gave the pair its terms.
    Psn psn_in_terms;
    // The send queue's head when the daemon last took it from the library.
    u32 head_when_taken = 0;
};

using Pairings = boost::intrusive::list<Pairing, boost::intrusive::constant_time_size<false>>;

// For the control path of the QP's context. Gives nothing if the QP cannot have a pair.
std::optional<rm::PairGrant> grant_pair(QueuePair& qp, const rm::CoreAccess& own_cores);

}  // namespace pvroce::roce

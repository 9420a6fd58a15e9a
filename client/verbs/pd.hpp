// A protection domain. The daemon counts its QPs, SRQs and MRs, but address handles live in the library alone.
#pragma once

#include "client/verbs/context.hpp"

namespace pvroce::client {

struct Pd : ibv_pd {
    // Each address handle holds a copy. It is not a plain count, because a PD whose context has ended can go first.
    std::shared_ptr<const bool> use = std::make_shared<const bool>();

    [[nodiscard]] long address_handles() const { return use.use_count() - 1; }
};

}  // namespace pvroce::client

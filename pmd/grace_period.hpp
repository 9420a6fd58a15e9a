// One core's side of RCU. Each core has a QSBR variable to itself, so that a writer can wait for some and not others.
#pragma once

#include <rte_rcu_qsbr.h>

#include <cstdlib>
#include <memory>

#include "emu/base/types.hpp"

namespace pvroce::pmd {

class GracePeriod {
public:
    GracePeriod()
        : variable_{
              static_cast<rte_rcu_qsbr*>(std::aligned_alloc(alignof(rte_rcu_qsbr), rte_rcu_qsbr_get_memsize(1)))} {
        if (!variable_) throw std::bad_alloc{};
        rte_rcu_qsbr_init(variable_.get(), 1);
        rte_rcu_qsbr_thread_register(variable_.get(), 0);
    }

    // For the core.
    void go_online() { rte_rcu_qsbr_thread_online(variable_.get(), 0); }
    void go_offline() { rte_rcu_qsbr_thread_offline(variable_.get(), 0); }
    void note_quiescent() { rte_rcu_qsbr_quiescent(variable_.get(), 0); }

    // For a writer, after a full fence that pairs with the one in go_online().
    [[nodiscard]] u64 start() { return rte_rcu_qsbr_start(variable_.get()); }
    [[nodiscard]] bool has_passed(u64 token) { return rte_rcu_qsbr_check(variable_.get(), token, false) != 0; }

private:
    struct Free {
        void operator()(rte_rcu_qsbr* variable) const { std::free(variable); }
    };

    std::unique_ptr<rte_rcu_qsbr, Free> variable_;
};

}  // namespace pvroce::pmd

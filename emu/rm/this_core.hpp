// Which poll core the calling thread is acting as, so that code which one core owns can assert that it runs there.
#pragma once

#include <utility>

#include "emu/base/assert.hpp"
#include "emu/base/types.hpp"

namespace pvroce::rm {

// Marks the thread as a core until the end of the scope. Scopes nest, because tests run several cores on one thread.
class OnCore {
public:
    explicit OnCore(u32 core) {
        if constexpr (asserts_enabled) outer_ = std::exchange(current, core);
    }
    OnCore(const OnCore&) = delete;
    OnCore& operator=(const OnCore&) = delete;
    ~OnCore() {
        if constexpr (asserts_enabled) current = outer_;
    }

private:
    friend bool is_on_core(u32 core);

    static constexpr u32 no_core = ~0U;
    static inline thread_local u32 current = no_core;
    u32 outer_ = no_core;
};

// Whether the caller is in that core's turn, or in work that Cores::run_on() runs there. It is for PVROCE_ASSERT alone:
// a build without asserts does not keep track, and always answers true.
inline bool is_on_core(u32 core) { return !asserts_enabled || OnCore::current == core; }

}  // namespace pvroce::rm

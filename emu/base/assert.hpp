// Checks of the program's own invariants. Never use one on input from a client or the wire, which must be refused.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace pvroce {

#ifdef PVROCE_ASSERTS
inline constexpr bool asserts_enabled = true;
#else
inline constexpr bool asserts_enabled = false;
#endif

[[noreturn, gnu::cold]] inline void fail_assertion(const char* condition, const char* file, int line) {
    (void)std::fprintf(stderr, "%s:%d: assertion failed: %s\n", file, line, condition);
    std::abort();
}

}  // namespace pvroce

// The condition is always compiled, so that it cannot go stale. It is evaluated only in a build with asserts.
#define PVROCE_ASSERT(...)                                                                       \
    do {                                                                                         \
        if constexpr (::pvroce::asserts_enabled) {                                               \
            (__VA_ARGS__) ? void() : ::pvroce::fail_assertion(#__VA_ARGS__, __FILE__, __LINE__); \
        }                                                                                        \
    } while (false)

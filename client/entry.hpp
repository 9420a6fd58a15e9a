// What the library's exported functions share.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cerrno>

#include "client/preload/symbols.hpp"
#include "client/sanitizers.hpp"

#define PVROCE_EXPORT extern "C" __attribute__((visibility("default")))

// The function that ours stands in front of. It takes no lock, because some are called from signal handlers.
#define PVROCE_NEXT_AS(type, name)                                             \
    [] {                                                                       \
        static constinit std::atomic<void*> found{nullptr};                    \
        void* next = found.load(std::memory_order_relaxed);                    \
        if (next == nullptr) found = next = ::pvroce::client::find_next(name); \
        return reinterpret_cast<type>(next);                                   \
    }()
#define PVROCE_NEXT(function) PVROCE_NEXT_AS(decltype(&::function), #function)

namespace pvroce::client {

// Verbs report a failure in one of three ways, and all of them set errno.
inline int error_code(int code) {
    if (code != 0) errno = code;
    return code;
}

inline std::nullptr_t no_object(int code) {
    errno = code;
    return nullptr;
}

inline int minus_one(int code) {
    errno = code;
    return -1;
}

}  // namespace pvroce::client

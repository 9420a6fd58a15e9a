// Keeps signal handlers and other threads off a range between the copying of its pages and their replacement.
#pragma once

#include <csignal>

#include "emu/base/types.hpp"

namespace pvroce::client {

// The holder must stay off the range too. That rules out the heap, which a stale MR may cover.
class HeldPages {
public:
    enum class From : u8 {
        // Whoever touches a page that has been taken out of the range waits.
        all_access,
        writes,
    };

    HeldPages(u64 start, u64 length, From from, bool is_single_threaded);
    HeldPages(const HeldPages&) = delete;
    HeldPages& operator=(const HeldPages&) = delete;
    ~HeldPages();

    explicit operator bool() const { return is_held_; }

    // It takes a privilege.
    static bool can_hold_threads();
    // Whether the program handles the range's faults itself, which would end if the mapping were replaced.
    static bool has_fault_handler(u64 start, u64 length);

private:
    sigset_t signals_{};
    int fd_ = -1;
    bool is_held_ = false;
};

}  // namespace pvroce::client

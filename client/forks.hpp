// Locks that a forked child can take, whatever its parent's other threads were doing at the fork.
#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>

#include "emu/base/types.hpp"

namespace pvroce::client {

// One more in a child than in its parent. It changes only while the child has one thread.
inline constinit u32 fork_generation = 1;

// A spin lock that counts as free if it was taken before a fork.
class QueueLock {
public:
    void lock() {
        // The holder may be waiting for this very CPU.
        while (!try_lock()) sched_yield();
    }
    bool try_lock() { return taken_in_.exchange(fork_generation, std::memory_order_acquire) != fork_generation; }
    void unlock() { taken_in_.store(0, std::memory_order_release); }

private:
    std::atomic<u32> taken_in_{0};
};

// Guards the tables that the library has one of in each process. fork() takes it too, so a child finds them whole.
// A thread may take it again, because closing a descriptor under it comes back into the library.
class ProcessLock {
public:
    ProcessLock() { acquire(); }
    ProcessLock(const ProcessLock&) = delete;
    ProcessLock& operator=(const ProcessLock&) = delete;
    ~ProcessLock() { release(); }

    static void acquire() {
        if (depth++ == 0) mutex.lock();
    }
    static void release() {
        if (--depth == 0) mutex.unlock();
    }

private:
    // Not a recursive mutex, which knows its owner by a thread id that changes in the child.
    static inline constinit std::mutex mutex;
    static inline constinit thread_local u32 depth = 0;
};

}  // namespace pvroce::client

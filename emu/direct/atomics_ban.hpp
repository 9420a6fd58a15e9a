// Decides whether the libraries may do atomics. They use the CPU's own instructions. On a page that is not mapped, the
// daemon has the kernel copy the word out and back under a lock, which no library may take, because it can be stopped.
// Any two MRs can name the same word, so one such MR anywhere leaves every atomic to the daemon.
#pragma once

#include <memory>

namespace pvroce::direct {

class Exports;

// When the constructor returns, no library is in an atomic, and none starts one for as long as the object lasts.
class AtomicsBan {
public:
    AtomicsBan();
    AtomicsBan(const AtomicsBan&) = delete;
    AtomicsBan& operator=(const AtomicsBan&) = delete;
    ~AtomicsBan();

    // Keeps a context's table up to date from now on.
    static void inform(const std::shared_ptr<Exports>& exports);
};

}  // namespace pvroce::direct

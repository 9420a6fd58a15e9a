// What MemorySanitizer, ThreadSanitizer and valgrind have to be told. The first two see only this library's calls to
// libc, and none of them sees what another process writes. Each function does nothing without its tool.
#pragma once

#include <cstddef>

namespace pvroce::client {

bool has_msan();

namespace sanitizers {

bool is_any_present();

// The bytes count as initialised from now on. `start` may be null.
void mark_initialised(const void* start, std::size_t size);

// What a thread did before a post happens before what any thread does after it has polled a completion.
void note_post();
void note_completion();

// libibverbs needs libnl, whose constructor draws a false report from MSan, and runs before ours. But MSan looks up
// libc's functions earlier still. So its checks of libc's calls are off from the first of these until the second.
void note_look_up();
void note_libraries_started();

// While it lasts, the tools report nothing of this thread's calls. It is for the length of a call into the library.
class Unchecked {
public:
    // `outputs` are the program's variables that the call fills in. Each may be null.
    template <class... Output>
    explicit Unchecked(Output*... outputs) : is_active_{is_any_present()} {
        if (!is_active_) return;
        begin();
        // NOLINTNEXTLINE(bugprone-sizeof-expression): some outputs are pointers.
        (mark_initialised(static_cast<const void*>(outputs), sizeof(Output)), ...);
    }
    Unchecked(const Unchecked&) = delete;
    Unchecked& operator=(const Unchecked&) = delete;
    ~Unchecked() {
        if (is_active_) end();
    }

private:
    static void begin();
    static void end();

    bool is_active_;
};

}  // namespace sanitizers
}  // namespace pvroce::client

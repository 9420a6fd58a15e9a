#include "client/sanitizers.hpp"

#include <valgrind/memcheck.h>

#include <cstdlib>
#include <new>
#include <utility>

#include "client/entry.hpp"

// These are null unless the program has that sanitizer.
// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizers' names.
extern "C" {
[[gnu::weak]] void __msan_unpoison(void* start, std::size_t size);
[[gnu::weak]] void __msan_scoped_disable_interceptor_checks();
[[gnu::weak]] void __msan_scoped_enable_interceptor_checks();
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
[[gnu::weak]] void AnnotateIgnoreReadsBegin(const char* file, int line);
[[gnu::weak]] void AnnotateIgnoreReadsEnd(const char* file, int line);
}

namespace __gnu_cxx {
void __freeres() noexcept;
}

// gcc's AddressSanitizer refuses to start behind a preloaded library, in case that one replaces malloc. Ours does not.
// `pvroce run` also puts this in ASAN_OPTIONS, for programs that define this function themselves. The function serves
// those whose test runner overwrites the variable.
PVROCE_EXPORT const char* __asan_default_options() { return "verify_asan_link_order=0"; }
// NOLINTEND(bugprone-reserved-identifier)

namespace pvroce::client {
namespace {

constinit char posts_and_polls = 0;
constinit enum class Start { early, unchecked, over } process_start = Start::early;

bool has_tsan() { return __tsan_acquire != nullptr && AnnotateIgnoreReadsBegin != nullptr; }

// MSan does not see the stores that fill in our objects, which the program then reads.
void* hand_out(void* block, std::size_t size) {
    if (block == nullptr) throw std::bad_alloc{};
    if (has_msan()) __msan_unpoison(block, size);
    return block;
}

// valgrind frees the reserve for exceptions that a shared libstdc++ keeps, but does not know of the copy in here.
[[gnu::destructor]] void free_runtime_for_valgrind() {
    if (RUNNING_ON_VALGRIND != 0) __gnu_cxx::__freeres();
}

}  // namespace

bool has_msan() { return __msan_unpoison != nullptr; }

namespace sanitizers {

bool is_any_present() { return has_msan() || has_tsan() || RUNNING_ON_VALGRIND != 0; }

void mark_initialised(const void* start, std::size_t size) {
    if (start == nullptr) return;
    if (has_msan()) __msan_unpoison(const_cast<void*>(start), size);
    (void)VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(start, size);
}

void note_post() {
    if (has_tsan()) __tsan_release(&posts_and_polls);
}

void note_completion() {
    if (has_tsan()) __tsan_acquire(&posts_and_polls);
}

void note_look_up() {
    if (!has_msan() || process_start != Start::early) return;
    __msan_scoped_disable_interceptor_checks();
    process_start = Start::unchecked;
}

void note_libraries_started() {
    if (std::exchange(process_start, Start::over) == Start::unchecked) __msan_scoped_enable_interceptor_checks();
}

void Unchecked::begin() {
    VALGRIND_DISABLE_ERROR_REPORTING;
    // In spite of its name, it covers writes too.
    if (has_tsan()) AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
    if (!has_msan()) return;
    __msan_scoped_disable_interceptor_checks();
    // The stack below still has the marks of the program's earlier calls, and memcpy() would carry them into results.
    constexpr std::size_t deepest_call = 32 << 10;
    constexpr std::size_t callers_frame = 64;
    __msan_unpoison(static_cast<char*>(__builtin_frame_address(0)) - deepest_call, deepest_call + callers_frame);
}

void Unchecked::end() {
    if (has_msan()) __msan_scoped_enable_interceptor_checks();
    if (has_tsan()) AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    VALGRIND_ENABLE_ERROR_REPORTING;
}

}  // namespace sanitizers
}  // namespace pvroce::client

// These are the library's alone, as all of its C++ runtime is.
// NOLINTBEGIN(misc-new-delete-overloads): the runtime's own delete calls free().
void* operator new(std::size_t size) { return pvroce::client::hand_out(std::malloc(size + (size == 0 ? 1 : 0)), size); }

void* operator new(std::size_t size, std::align_val_t alignment) {
    void* block = nullptr;
    const int error = posix_memalign(&block, std::max(static_cast<std::size_t>(alignment), sizeof block), size);
    return pvroce::client::hand_out(error == 0 ? block : nullptr, size);
}
// NOLINTEND(misc-new-delete-overloads)

// The system calls that move pages. Those bypass libc, where UCX would take them for the
// program's own unmapping, a sanitizer would object to the bytes between the program's allocations, and a thread
// could be cancelled half way.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

#include "emu/mem/kernel_page.hpp"

namespace pvroce::client {

// In client/memory, a page is always the kernel's.
using mem::kernel_page_size;
using mem::page_ceiling;
using mem::page_floor;

inline constexpr int read_write = PROT_READ | PROT_WRITE;

inline void* pointer_to(u64 address) { return reinterpret_cast<void*>(address); }  // NOLINT(performance-no-int-to-ptr)

namespace page_calls {

inline bool advise(u64 start, u64 length, int advice) { return syscall(SYS_madvise, start, length, advice) == 0; }
inline void unmap(u64 start, u64 length) {
    if (length != 0) syscall(SYS_munmap, start, length);
}

// This and resize() give an address, or 0.
inline u64 map(u64 hint, u64 length, int protection, int flags, int fd = -1, u64 offset = 0) {
    const long start = syscall(SYS_mmap, hint, length, protection, flags, fd, offset);
    return start == -1 ? 0 : start;
}

inline u64 resize(u64 start, u64 length, u64 new_length) {
    const long moved = syscall(SYS_mremap, start, length, new_length, MREMAP_MAYMOVE);
    return moved == -1 ? 0 : moved;
}

// Puts a mapping in the place of whatever is at `to`, in one step that no other thread can come between.
inline bool move(u64 from, u64 length, u64 to, int flags = 0) {
    return syscall(SYS_mremap, from, length, length, MREMAP_MAYMOVE | MREMAP_FIXED | flags, to) != -1;
}

// Maps the pages of a shared mapping at `to` as well.
inline bool duplicate(u64 from, u64 length, u64 to) {
    return syscall(SYS_mremap, from, u64{0}, length, MREMAP_MAYMOVE | MREMAP_FIXED, to) != -1;
}

// `call` is SYS_pread64 or SYS_pwrite64.
inline bool transfer(long call, int file, u64 start, u64 length, u64 offset) {
    for (u64 done = 0; done < length;) {
        const long count = syscall(call, file, start + done, length - done, offset + done);
        if (count <= 0) return false;
        done += static_cast<u64>(count);
    }
    return true;
}

// Volatile, so that the compiler does not turn it into memcpy().
inline void copy(u64 from, u64 length, u64 to) {
    const auto* const source = static_cast<const volatile u64*>(pointer_to(from));
    auto* const target = static_cast<u64*>(pointer_to(to));
    for (u64 i = 0; i < length / sizeof(u64); ++i) target[i] = source[i];
}

}  // namespace page_calls

// Addresses that the library has mapped, and unmaps unless it has moved them elsewhere.
class OwnedPages {
public:
    OwnedPages() = default;
    OwnedPages(u64 start, u64 length) : start_{start}, length_{start != 0 ? length : 0} {}
    OwnedPages(OwnedPages&& other) noexcept : start_{other.start_}, length_{std::exchange(other.length_, 0)} {}
    OwnedPages& operator=(OwnedPages other) noexcept {
        std::swap(start_, other.start_);
        std::swap(length_, other.length_);
        return *this;
    }
    ~OwnedPages() { page_calls::unmap(start_, length_); }

    static OwnedPages anonymous(u64 length, int protection, u64 hint = 0) {
        return {page_calls::map(hint, length, protection, MAP_PRIVATE | MAP_ANONYMOUS), length};
    }

    // Inaccessible at first, because under mlockall() anything else would be filled at once.
    static OwnedPages of_file(int fd, u64 offset, u64 length, int sharing) {
        OwnedPages pages{page_calls::map(0, length, PROT_NONE, sharing, fd, offset), length};
        munlock(pointer_to(pages.start_), pages.length_);
        return pages;
    }

    OwnedPages take_front(u64 length) {
        length_ -= length;
        return {std::exchange(start_, start_ + length), length};
    }

    // Gives the first `length` bytes away.
    bool move_front_to(u64 place, u64 length) {
        if (!page_calls::move(start_, length, place)) return false;
        start_ += length;
        length_ -= length;
        return true;
    }

    bool grow_to(u64 length) {
        const u64 start = page_calls::resize(start_, length_, length);
        if (start == 0) return false;
        start_ = start;
        length_ = length;
        return true;
    }

    [[nodiscard]] u64 start() const { return start_; }
    [[nodiscard]] u64 length() const { return length_; }
    explicit operator bool() const { return length_ != 0; }

private:
    u64 start_ = 0;
    u64 length_ = 0;
};

}  // namespace pvroce::client

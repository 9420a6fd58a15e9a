// Owns a context's GuardPage.
#pragma once

#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <utility>

#include "emu/base/guard_page.hpp"
#include "emu/mem/kernel_page.hpp"

namespace pvroce::client {

class GuardMapping {
public:
    GuardMapping() {
        std::array<u64, 2> random{};
        (void)getrandom(random.data(), sizeof random, 0);
        // Far from the heap, the libraries and the stack. If it is taken, the kernel picks another.
        const u64 hint = mem::page_floor((u64{0x20} << 40) + random[0] % (u64{1} << 44));
        void* const start = mmap(std::bit_cast<void*>(hint), sizeof(GuardPage), PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED) return;
        madvise(start, sizeof(GuardPage), MADV_DONTFORK);
        page_ = static_cast<GuardPage*>(start);
        page_->token = random[1];
    }
    GuardMapping(const GuardMapping&) = delete;
    GuardMapping& operator=(const GuardMapping&) = delete;
    ~GuardMapping() { unmap(); }

    // Null if there was no memory for it.
    [[nodiscard]] GuardPage* get() const { return page_; }

    // A child does not have the page, and may have something else at its address.
    void unmap() {
        GuardPage* const page = std::exchange(page_, nullptr);
        if (page != nullptr && process_ == getpid()) munmap(page, sizeof(GuardPage));
    }

private:
    GuardPage* page_ = nullptr;
    pid_t process_ = getpid();
};

}  // namespace pvroce::client

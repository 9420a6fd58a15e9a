#include "pmd/port/quirks.hpp"

#include <dlfcn.h>
#include <rte_alarm.h>
#include <rte_interrupts.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>
#include <semaphore>

namespace pvroce::pmd::quirks {
namespace {

std::mutex unmap_mutex;
std::function<void()> before_unmap;

}  // namespace

void wait_before_driver_unmaps(std::function<void()> wait) {
    const std::lock_guard lock{unmap_mutex};
    before_unmap = std::move(wait);
}

void park_interrupt_thread() {
    static std::binary_semaphore parked{0};
    const auto park = [](void*) {
        parked.release();
        for (;;) pause();
    };
    if (rte_eal_alarm_set(1, park, nullptr) == 0) (void)parked.try_acquire_for(std::chrono::seconds{2});
}

}  // namespace pvroce::pmd::quirks

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved.
extern "C" int munmap(void* address, std::size_t size) noexcept {
    namespace quirks = pvroce::pmd::quirks;
    static const auto next = reinterpret_cast<decltype(&munmap)>(dlsym(RTLD_NEXT, "munmap"));
    if (rte_thread_is_intr() != 0) {
        const std::lock_guard lock{quirks::unmap_mutex};
        if (quirks::before_unmap) quirks::before_unmap();
    }
    return next(address, size);
}

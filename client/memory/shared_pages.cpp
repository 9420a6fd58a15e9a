#include "client/memory/shared_pages.hpp"

#include <dirent.h>
#include <pthread.h>

#include <mutex>

#include "client/memory/fork_snapshots.hpp"
#include "client/memory/ledger.hpp"
#include "emu/base/mapping.hpp"

namespace pvroce::client {
namespace {

// Below this, looking for a file costs more than it saves.
constexpr u64 smallest_shared_mr = u64{16} << 10;

struct MapMode {
    std::recursive_mutex mutex;
    Ledger ledger;
    // A child that has not run the fork handlers has a copy of all this, and must leave it alone.
    pid_t process = getpid();
};

// Never destroyed, because other threads may still be running when the program exits.
constinit MapMode* map_mode = nullptr;
constinit thread_local ForkSnapshots fork_snapshots;
constinit thread_local bool holds_ledger_for_fork = false;

bool asks_for_map_mode() {
    const char* const mode = std::getenv("PVROCE_MEMORY");
    return mode != nullptr && std::string_view{mode} == "map";
}

bool is_in_map_mode() { return map_mode != nullptr && map_mode->process == getpid(); }

// Fork handlers nest: the first to be registered runs last before the fork, and first after it. These are registered
// before the program's, so its handlers' writes reach the snapshots, and its locks are taken before the ledger's.
void start_map_mode() {
    if (!asks_for_map_mode()) return;
    map_mode = new MapMode;
    pthread_atfork(
        [] {
            if (!is_in_map_mode()) return;
            map_mode->mutex.lock();
            fork_snapshots.take(map_mode->ledger.shared_areas());
            holds_ledger_for_fork = true;
        },
        [] {
            if (!std::exchange(holds_ledger_for_fork, false)) return;
            fork_snapshots.drop();
            map_mode->mutex.unlock();
        },
        [] {
            if (!std::exchange(holds_ledger_for_fork, false)) return;
            fork_snapshots.install();
            new (&map_mode->mutex) std::recursive_mutex;
            map_mode->process = getpid();
            map_mode->ledger.restart_in_child();
        });
}

void start_map_mode_once() {
    static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_map_mode);
}

[[gnu::constructor]] void start_map_mode_early() {
    if (asks_for_map_mode()) start_map_mode_once();
}

// These call the daemon, so they are registered after the connections' own handlers, and run before them.
void add_outer_fork_handlers() {
    start_map_mode_once();
    if (map_mode == nullptr) return;
    pthread_atfork(
        [] {
            if (const PagesLock lock; lock.ledger() != nullptr) lock.ledger()->begin_fork();
        },
        [] {
            if (const PagesLock lock; lock.ledger() != nullptr) lock.ledger()->end_fork();
        },
        nullptr);
}

// The program's own descriptor for a mapping's file, if the daemon can map that safely.
int find_sealed_file(const Area& area) {
    const std::unique_ptr<DIR, int (*)(DIR*)> folder{opendir("/proc/thread-self/fd"), closedir};
    while (const dirent* const entry = folder ? readdir(folder.get()) : nullptr) {
        const int fd = std::atoi(entry->d_name);
        struct stat status{};
        if (fstat(fd, &status) == 0 && status.st_ino == area.inode && status.st_dev == area.device &&
            safely_mappable_size(fd) >= area.offset + area.length()) {
            return fd;
        }
    }
    return -1;
}

void find_already_shared(u64 start, u64 end, SharedPages& pages) {
    const std::vector<Area> areas = read_areas(end);
    if (areas.empty()) return;
    const Area& area = areas.back();
    if (!area.shared || area.backing != Backing::file || area.start > start || area.end < end ||
        (area.protection & PROT_WRITE) == 0) {
        return;
    }
    pages.file = find_sealed_file(area);
    if (pages.file >= 0) pages.parts.push_back({start, end - start, area.offset + (start - area.start)});
}

}  // namespace

PagesLock::PagesLock() {
    static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_outer_fork_handlers);
    if (!is_in_map_mode()) return;
    map_mode->mutex.lock();
    ledger_ = &map_mode->ledger;
}

PagesLock::~PagesLock() {
    if (ledger_ != nullptr) map_mode->mutex.unlock();
}

SharedPages::SharedPages(const void* owner, u64 address, u64 length, std::optional<FilePlace> in_buffer)
    : owner_{owner}, address_{address}, length_{length} {
    if (in_buffer) {
        file = in_buffer->file;
        parts.push_back({start(), end() - start(), in_buffer->offset});
        return;
    }
    const PagesLock lock;
    if (lock.ledger() != nullptr && length != 0) lock.ledger()->add(*this);
    if (parts.empty() && length >= smallest_shared_mr) find_already_shared(start(), end(), *this);
    if (parts.empty()) file = -1;
}

SharedPages::SharedPages(const void* owner, OnDemand /*kind*/)
    : owner_{owner}, address_{0}, length_{0}, is_on_demand_{true} {
    add_foreign_registration(this);
}

SharedPages::~SharedPages() {
    if (is_on_demand_) remove_foreign_registration(this);
    if (const PagesLock lock; lock.ledger() != nullptr) lock.ledger()->remove(*this);
}

void SharedPages::release_all_of(const void* owner) {
    if (const PagesLock lock; lock.ledger() != nullptr) lock.ledger()->remove_all_of(owner);
}

bool SharedPages::cover_all() const {
    u64 covered = 0;
    for (const abi::host::SharedPart& part : parts) covered += part.length;
    return covered == end() - start();
}

void add_foreign_registration(const void* registration) {
    if (const PagesLock lock; lock.ledger() != nullptr) lock.ledger()->add_foreign(registration);
}

void remove_foreign_registration(const void* registration) {
    if (const PagesLock lock; lock.ledger() != nullptr) lock.ledger()->remove_foreign(registration);
}

}  // namespace pvroce::client

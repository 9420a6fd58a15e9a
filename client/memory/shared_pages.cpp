#include "client/memory/shared_pages.hpp"

#include <dirent.h>

#include <map>
#include <memory>
#include <mutex>

#include "client/memory/page_mover.hpp"

namespace pvroce::client {
namespace {

// Each move splits one of the program's mappings, of which the kernel allows about 65,000.
constexpr std::size_t most_moved_ranges = 4096;
// Below this, looking for a file costs more than it saves.
constexpr u64 smallest_shared_mr = 4 * page_size;

bool is_map_mode() {
    static const bool map = [] {
        const char* const mode = std::getenv("PVROCE_MEMORY");
        return mode != nullptr && std::string_view{mode} == "map";
    }();
    return map;
}

// Pages that the same MRs touch. A page is never moved while the daemon may be copying to it, that is, while
// another MR touches it.
struct Span {
    u64 end;
    u32 users = 0;
    // Zero unless the pages have been moved.
    u64 offset = 0;
};

class Ledger {
public:
    static Ledger& instance() {
        // Never destroyed, because other threads may still be running when the program exits.
        static auto* const ledger = [] {
            pthread_atfork([] { instance().before_fork(); }, [] { instance().after_fork(false); },
                           [] { instance().after_fork(true); });
            return new Ledger;
        }();
        return *ledger;
    }

    void add(u64 address, u64 length, SharedPages& pages) {
        const u64 end = page_ceiling(address + length);
        const std::lock_guard lock{mutex_};
        std::optional<std::vector<Area>> known;
        const auto areas = [&]() -> const std::vector<Area>& {
            return known ? *known : known.emplace(read_areas(end));
        };
        const std::array edges{page_floor(address), page_ceiling(address), page_floor(address + length), end};
        for (const u64 edge : edges) split_at(edge);
        for (u64 at = edges[0]; at < end;) {
            const auto next = spans_.lower_bound(at);
            const bool is_new = next == spans_.end() || next->first != at;
            const bool is_whole = at >= edges[1] && at < edges[2];
            const u64 limit = std::min(is_whole ? edges[2] : at + page_size, next != spans_.end() ? next->first : end);
            Span& span = is_new ? spans_[at] = {limit} : next->second;
            if (is_new && is_whole && moved_ < most_moved_ranges) {
                span.offset = mover_.move_out(areas(), at, span.end).value_or(0);
                moved_ += span.offset != 0 ? 1 : 0;
            }
            // The program may have unmapped an older MR's pages, and mapped others in their place.
            if (span.offset != 0 && (is_new || mover_.still_maps(areas(), at, span.end, span.offset))) {
                add_part(pages.parts, {at, span.end - at, span.offset});
            }
            ++span.users;
            at = span.end;
        }
        pages.file = mover_.file();
    }

    void remove(u64 start, u64 end) {
        const std::lock_guard lock{mutex_};
        for (auto span = spans_.lower_bound(start); span != spans_.end() && span->first < end;) {
            if (--span->second.users != 0) {
                ++span;
                continue;
            }
            if (span->second.offset != 0) {
                mover_.move_back(span->second.offset, span->second.end - span->first);
                --moved_;
            }
            span = spans_.erase(span);
        }
    }

private:
    static void add_part(std::vector<abi::host::SharedPart>& parts, const abi::host::SharedPart& part) {
        if (!parts.empty() && parts.back().address + parts.back().length == part.address &&
            parts.back().file_offset + parts.back().length == part.file_offset) {
            parts.back().length += part.length;
        } else if (parts.size() < abi::host::most_shared_parts) {
            parts.push_back(part);
        }
    }

    void split_at(u64 address) {
        const auto next = spans_.lower_bound(address);
        if (next == spans_.begin()) return;
        const auto holder = std::prev(next);
        if (holder->second.end <= address) return;
        Span rest = holder->second;
        if (rest.offset != 0) {
            rest.offset += address - holder->first;
            ++moved_;
        }
        holder->second.end = address;
        spans_.emplace(address, rest);
    }

    void before_fork() {
        mutex_.lock();
        mover_.before_fork();
    }

    void after_fork(bool in_child) {
        if (in_child) {
            mover_.after_fork_in_child();
            spans_.clear();
            moved_ = 0;
        } else {
            mover_.after_fork_in_parent();
        }
        mutex_.unlock();
    }

    std::mutex mutex_;
    std::map<u64, Span> spans_;
    std::size_t moved_ = 0;
    PageMover mover_;
};

// The program's own descriptor for a mapping's file, if the daemon can map that safely.
int find_sealed_file(const Area& area) {
    const std::unique_ptr<DIR, int (*)(DIR*)> folder{opendir("/proc/self/fd"), closedir};
    while (const dirent* const entry = folder ? readdir(folder.get()) : nullptr) {
        const int fd = std::atoi(entry->d_name);
        struct stat status{};
        if (fstat(fd, &status) == 0 && status.st_ino == area.inode && status.st_dev == area.device &&
            safely_mappable_size(fd) >= area.offset + (area.end - area.start)) {
            return fd;
        }
    }
    return -1;
}

void find_already_shared(u64 start, u64 end, SharedPages& pages) {
    const std::vector<Area> areas = read_areas(end);
    if (areas.empty()) return;
    const Area& area = areas.back();
    if (!area.shared || area.start > start || area.end < end || (area.protection & PROT_WRITE) == 0) return;
    pages.file = find_sealed_file(area);
    if (pages.file >= 0) pages.parts.push_back({start, end - start, area.offset + (start - area.start)});
}

}  // namespace

SharedPages::SharedPages(u64 address, u64 length) : start_{page_floor(address)}, end_{page_ceiling(address + length)} {
    if (is_map_mode()) {
        Ledger::instance().add(address, length, *this);
        counted_in_ = getpid();
    }
    if (parts.empty() && length >= smallest_shared_mr) find_already_shared(start_, end_, *this);
    if (parts.empty()) file = -1;
}

SharedPages::~SharedPages() {
    if (counted_in_ != 0 && counted_in_ == getpid()) Ledger::instance().remove(start_, end_);
}

bool SharedPages::cover_all() const {
    u64 covered = 0;
    for (const abi::host::SharedPart& part : parts) covered += part.length;
    return covered == end_ - start_;
}

}  // namespace pvroce::client

// Map mode's record of which MRs touch each page, and of which pages have been moved. It decides when pages may move.
#pragma once

#include <map>
#include <set>

#include "client/memory/moved_pages.hpp"
#include "client/memory/shared_pages.hpp"

namespace pvroce::client {

// Pages stay where they are while anyone else may reach them other than through this process's page tables: the
// daemon in the middle of a copy, or a device that has pinned them. The caller holds a PagesLock.
class Ledger {
public:
    // Fills in the parts that the daemon may map.
    void add(SharedPages& pages);
    void remove(SharedPages& pages);
    void remove_all_of(const void* owner);

    void add_foreign(const void* registration) { foreign_.insert(registration); }
    void remove_foreign(const void* registration);

    // Makes moved pages private, so that fork() treats them as any others, whatever threads and fork handlers do. The
    // daemon copies them from then on. No more move until the fork has ended.
    void begin_fork();
    void end_fork() { --forks_; }
    // Those that begin_fork() had to leave.
    [[nodiscard]] std::vector<Area> shared_areas() const;
    // A child starts with no MRs, and with ordinary memory.
    void restart_in_child();

private:
    // Pages that the same MRs touch.
    struct Span {
        u64 end;
        u32 users = 0;
        std::optional<MovedPages> moved;
    };
    class Survey;

    void split_at(u64 address);
    Span& add_span(u64 start, u64 limit, Survey& survey);
    [[nodiscard]] bool is_touched(const Area& area) const;
    bool release(const SharedPages& pages);
    void return_unused(Survey& survey);
    bool return_pages(MovedPages& moved, Survey& survey) const;
    void count_moved(std::ptrdiff_t change);

    template <class Visit>
    void for_each_moved(Visit visit) const;

    std::map<u64, Span> spans_;
    std::set<SharedPages*> mrs_;
    // Moved pages that no MR needs. They wait here until they can go back.
    std::vector<MovedPages> unused_;
    // Those, and the spans' too.
    std::size_t moved_count_ = 0;
    std::weak_ptr<PageFile> file_;
    // MRs of real devices, and calls that are making one.
    std::multiset<const void*> foreign_;
    int forks_ = 0;
};

}  // namespace pvroce::client

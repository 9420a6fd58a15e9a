// Private pages that have been moved to a file that the daemon can map, and their way back.
#pragma once

#include <memory>

#include "client/memory/area_settings.hpp"
#include "client/memory/checked_fd.hpp"

namespace pvroce::client {

// A sparse memfd. No offset is used twice, and a gap follows each range, so a mapping of the file that is dropped or
// grown finds only zeros, as ordinary memory would.
struct PageFile : CheckedFd {
    static std::shared_ptr<PageFile> create();
    using CheckedFd::CheckedFd;

    u64 unused_offset = 0;
};

// Where moved pages are now. The program may have unmapped, moved or protected any of them.
class Places {
public:
    explicit Places(const std::vector<Area>& areas);

    // The parts of areas that map this range of the file, in the file's order.
    [[nodiscard]] std::vector<Area> of(const PageFile& file, u64 offset, u64 length) const;

private:
    std::vector<Area> areas_;
};

// The program's own mapping is emptied and set aside meanwhile. When it returns, it has all its flags and policies,
// and the kernel joins it to its neighbours again, which it might not do for a new one.
class MovedPages {
public:
    struct PrivateView {
        Area part;
        AreaSettings settings;
    };

    // Gives nothing, and leaves the pages as they were, if the program could tell that they had moved.
    static std::optional<MovedPages> move_out(std::shared_ptr<PageFile> file, u64 start, u64 length,
                                              bool is_single_threaded);

    // Keeps the first `length` bytes, and gives the rest.
    MovedPages split(u64 length);

    [[nodiscard]] std::vector<Area> parts(const Places& places) const;
    // For when /proc cannot be read: the pages at the first address that are still shared.
    [[nodiscard]] std::vector<Area> likely_shared_parts() const;
    [[nodiscard]] const std::shared_ptr<PageFile>& file() const { return file_; }
    [[nodiscard]] u64 offset() const { return offset_; }

    // Makes the parts ordinary memory again. On failure, this stands for those that remain. The daemon must not be
    // using them, and this object must not be on the heap (see HeldPages).
    [[nodiscard]] bool move_back(const std::vector<Area>& parts, bool is_single_threaded);

    // The way out of sharing when other threads cannot be held. The first call maps the same file pages privately, in
    // one step, and the second has the kernel copy them. Between the two, writes to the file still show.
    [[nodiscard]] std::optional<PrivateView> map_privately(const Area& part) const;
    void leave_file(const PrivateView& view) const;

private:
    MovedPages(std::shared_ptr<PageFile> file, u64 address, u64 offset, OwnedPages original)
        : file_{std::move(file)}, address_{address}, offset_{offset}, original_{std::move(original)} {}

    bool move_part_back(Area part, bool is_single_threaded);
    void forget_front(u64 length);
    void free_in_file(u64 offset, u64 length) const;

    std::shared_ptr<PageFile> file_;
    u64 address_;
    u64 offset_;
    OwnedPages original_;
    // The gap follows these pages, so the program can grow them with mremap().
    bool can_grow_ = true;
};

}  // namespace pvroce::client

// Moves private pages onto a file that the daemon can map, and back, without losing a write.
#pragma once

#include <sys/stat.h>

#include "client/memory/process_maps.hpp"
#include "emu/base/mapping.hpp"

namespace pvroce::client {

class PageMover {
public:
    // Gives the pages' offset in the file, or nothing if they cannot be moved safely.
    std::optional<u64> move_out(const std::vector<Area>& areas, u64 start, u64 end);
    // Makes private whatever still maps this part of the file, wherever that now is.
    void move_back(u64 offset, u64 length) const;
    [[nodiscard]] bool still_maps(const std::vector<Area>& areas, u64 start, u64 end, u64 offset) const;

    // A forked child gets a private copy of the pages as they were.
    void before_fork();
    void after_fork_in_parent() { snapshots_.clear(); }
    void after_fork_in_child();

    [[nodiscard]] int file() const { return file_.get(); }

private:
    struct Snapshot {
        Area area;
        Mapping copy;
    };

    bool open_file();
    [[nodiscard]] bool move_piece(u64 start, u64 length, u64 offset) const;
    [[nodiscard]] bool is_of_file(const Area& area) const {
        return file_ && area.inode == identity_.st_ino && area.device == identity_.st_dev;
    }
    [[nodiscard]] Mapping fill(Mapping room, u64 offset) const;
    bool make_private(const Area& area, Mapping copy) const;

    Fd file_;
    struct stat identity_{};
    u64 unused_offset_ = page_size;
    std::vector<Snapshot> snapshots_;
};

}  // namespace pvroce::client

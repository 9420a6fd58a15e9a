// What a program has set on a mapping with madvise(), mlock() and the like.
#pragma once

#include "client/memory/process_maps.hpp"

namespace pvroce::client {

class AreaSettings {
public:
    // Only smaps has these, and to reach an area the kernel walks every page below it. So an area is read quickly
    // only in a place like this, below the program's own memory.
    static OwnedPages quick_place(u64 length);
    static std::optional<AreaSettings> read(u64 address);
    // Gives nothing if another thread has mapped something else there since the areas were read.
    static std::optional<AreaSettings> of(const Area& area);

    // Whether the program has asked for nothing that it would miss while the pages are in a file.
    [[nodiscard]] bool allow_moving() const { return is_ordinary_ && protection_key_ == 0; }
    [[nodiscard]] bool is_inherited() const;

    // Both are for a mapping that stands in for the area. The lock comes once it has replaced the area, because the
    // limit on locked memory may have no room for the two.
    [[nodiscard]] bool apply(u64 start, u64 length, int protection) const;
    void apply_lock(u64 start, u64 length) const;

private:
    void add_flag(std::string_view flag);

    // A bit for each entry in the table of advice.
    u32 advice_ = 0;
    // What is mapped at the address that was read.
    ino_t inode_ = 0;
    u64 offset_ = 0;
    int protection_key_ = 0;
    bool is_locked_ = false;
    bool locks_on_fault_ = false;
    bool is_ordinary_ = true;
};

}  // namespace pvroce::client

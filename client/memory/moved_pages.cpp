#include "client/memory/moved_pages.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>

#include "client/memory/held_pages.hpp"
#include "emu/base/mapping.hpp"

namespace pvroce::client {
namespace {

constexpr u64 page_file_size = u64{1} << 62;
constexpr u64 page_file_gap = u64{1} << 36;
// Pages move in steps, so that each reuses those that the last one freed, and the memory is never needed twice.
constexpr u64 move_step = 2 << 20;

// Asking for a cache flush is the one question about a lock that costs nothing and changes nothing.
bool is_locked(u64 start, u64 length) { return syscall(SYS_msync, start, length, MS_ASYNC | MS_INVALIDATE) != 0; }

// The program cannot go on without its memory. The ledger keeps well below the limit on mappings, so this takes a
// kernel that cannot allocate a page table.
void insist(bool succeeded) {
    if (succeeded) return;
    constexpr std::string_view message = "pvroce: out of memory while moving an MR's pages; use --memory=copy\n";
    syscall(SYS_write, STDERR_FILENO, message.data(), message.size());
    std::abort();
}

// Empties the pages into the file, or leaves them as they were.
bool empty_into(int file, u64 offset, const OwnedPages& pages) {
    for (u64 done = 0; done < pages.length(); done += move_step) {
        const u64 length = std::min(move_step, pages.length() - done);
        if (!page_calls::transfer(SYS_pwrite64, file, pages.start() + done, length, offset + done)) {
            insist(page_calls::transfer(SYS_pread64, file, pages.start(), done, offset));
            return false;
        }
        page_calls::advise(pages.start() + done, length, MADV_DONTNEED);
    }
    return true;
}

// Puts the file's pages in the place of the program's mapping, and gives that.
OwnedPages replace_with_file(int file, u64 offset, u64 start, u64 length, bool is_single_threaded) {
    OwnedPages shared = OwnedPages::of_file(file, offset, length, MAP_SHARED);
    OwnedPages inspected = AreaSettings::quick_place(length);
    OwnedPages aside = OwnedPages::anonymous(length, PROT_NONE);
    if (!shared || !inspected || !aside) return {};
    const HeldPages held{start, length, HeldPages::From::all_access, is_single_threaded};
    // An empty mapping stays behind, so that no other thread is given these addresses.
    if (!held || !page_calls::move(start, length, inspected.start(), MREMAP_DONTUNMAP)) return {};
    const auto settings = AreaSettings::read(inspected.start());
    if (!settings || !settings->allow_moving() || !settings->apply(shared.start(), length, read_write) ||
        !inspected.move_front_to(aside.start(), length)) {
        insist(inspected.move_front_to(start, length));
        return {};
    }
    if (!empty_into(file, offset, aside)) {
        insist(aside.move_front_to(start, length));
        return {};
    }
    insist(shared.move_front_to(start, length));
    return aside;
}

}  // namespace

std::shared_ptr<PageFile> PageFile::create() {
    // Growing a file past this limit raises SIGXFSZ.
    if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < page_file_size) return nullptr;
    auto made = make_sealed_memfd(std::string{moved_pages_file_name}.c_str(), page_file_size);
    return made ? std::make_shared<PageFile>(std::move(*made)) : nullptr;
}

Places::Places(const std::vector<Area>& areas) {
    std::ranges::copy_if(areas, std::back_inserter(areas_),
                         [](const Area& area) { return area.backing == Backing::moved; });
    std::ranges::sort(areas_, {}, [](const Area& area) { return std::pair{area.inode, area.offset}; });
}

std::vector<Area> Places::of(const PageFile& file, u64 offset, u64 length) const {
    std::vector<Area> parts;
    const auto end_in_file = [](const Area& area) { return std::pair{area.inode, area.offset + area.length()}; };
    for (auto area = std::ranges::upper_bound(areas_, std::pair{file.id().inode, offset}, {}, end_in_file);
         area != areas_.end() && file.id() == FileId{area->device, area->inode} && area->offset < offset + length;
         ++area) {
        Area& part = parts.emplace_back(*area);
        part.offset = std::max(area->offset, offset);
        part.start += part.offset - area->offset;
        part.end = part.start + (std::min(area->offset + area->length(), offset + length) - part.offset);
    }
    return parts;
}

std::optional<MovedPages> MovedPages::move_out(std::shared_ptr<PageFile> file, u64 start, u64 length,
                                               bool is_single_threaded) {
    const int fd = file->get();
    // The kernel keeps a mapping's identity through a move only if one of its pages has been written.
    if (fd < 0 || length + page_file_gap > page_file_size - file->unused_offset || is_locked(start, length) ||
        !page_calls::advise(start, kernel_page_size(), MADV_POPULATE_WRITE)) {
        return std::nullopt;
    }
    const u64 offset = std::exchange(file->unused_offset, file->unused_offset + length + page_file_gap);
    MovedPages moved{std::move(file), start, offset, replace_with_file(fd, offset, start, length, is_single_threaded)};
    if (!moved.original_) {
        moved.free_in_file(offset, length);
        return std::nullopt;
    }
    page_calls::advise(start, length, MADV_POPULATE_WRITE);
    return moved;
}

MovedPages MovedPages::split(u64 length) {
    OwnedPages front = original_.take_front(length);
    MovedPages rest{file_, address_ + length, offset_ + length, std::exchange(original_, std::move(front))};
    rest.can_grow_ = std::exchange(can_grow_, false);
    return rest;
}

std::vector<Area> MovedPages::parts(const Places& places) const {
    return places.of(*file_, offset_, original_.length() + (can_grow_ ? page_file_gap / 2 : 0));
}

// Only a shared mapping can be duplicated.
std::vector<Area> MovedPages::likely_shared_parts() const {
    std::vector<Area> parts;
    for (u64 page = address_; page < address_ + original_.length(); page += kernel_page_size()) {
        const OwnedPages probe = OwnedPages::anonymous(kernel_page_size(), PROT_NONE);
        if (!probe || !page_calls::duplicate(page, kernel_page_size(), probe.start())) continue;
        if (parts.empty() || parts.back().end != page) parts.push_back({page, page, read_write, true, Backing::moved});
        parts.back().end += kernel_page_size();
    }
    return parts;
}

bool MovedPages::move_back(const std::vector<Area>& parts, bool is_single_threaded) {
    const u64 needed = parts.empty() ? 0 : parts.back().offset + parts.back().length() - offset_;
    if (needed > original_.length() && !original_.grow_to(needed)) return false;
    for (const Area& part : parts) {
        if (!move_part_back(part, is_single_threaded)) return false;
    }
    forget_front(original_.length());
    return true;
}

bool MovedPages::move_part_back(Area part, bool is_single_threaded) {
    // The frames of these very calls would change between the copy and the replacement.
    if (part.offset < offset_ || part.holds_own_stack()) return false;
    forget_front(part.offset - offset_);
    const int fd = part.shared ? file_->get() : -1;
    const auto settings = AreaSettings::of(part);
    if (!settings) return false;
    const HeldPages held{part.start, part.length(), HeldPages::From::writes, is_single_threaded};
    if (!held) return false;
    for (u64 place = part.start; place < part.end; place += move_step) {
        const u64 length = std::min(move_step, part.end - place);
        const u64 copy = original_.start();
        // Cheaper than a fault for each page.
        if (!page_calls::advise(copy, length, MADV_POPULATE_WRITE)) return false;
        if (fd < 0 || !page_calls::transfer(SYS_pread64, fd, copy, length, offset_)) {
            if ((part.protection & PROT_READ) == 0 && mprotect(pointer_to(place), length, PROT_READ) != 0) return false;
            page_calls::copy(place, length, copy);
        }
        if (!settings->apply(copy, length, part.protection) || !original_.move_front_to(place, length)) return false;
        settings->apply_lock(place, length);
        free_in_file(offset_, length);
        address_ += length;
        offset_ += length;
    }
    return true;
}

void MovedPages::forget_front(u64 length) {
    free_in_file(offset_, length);
    original_.take_front(length);
    address_ += length;
    offset_ += length;
}

// If the descriptor has gone, the kernel frees the file with its last mapping.
void MovedPages::free_in_file(u64 offset, u64 length) const {
    if (const int fd = length != 0 ? file_->get() : -1; fd >= 0)
        syscall(SYS_fallocate, fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length);
}

std::optional<MovedPages::PrivateView> MovedPages::map_privately(const Area& part) const {
    OwnedPages view = OwnedPages::of_file(file_->get(), part.offset, part.length(), MAP_PRIVATE);
    if (!view || HeldPages::has_fault_handler(part.start, part.length())) return std::nullopt;
    const auto settings = AreaSettings::of(part);
    if (!settings || !settings->apply(view.start(), part.length(), part.protection) ||
        !view.move_front_to(part.start, part.length())) {
        return std::nullopt;
    }
    return PrivateView{part, *settings};
}

void MovedPages::leave_file(const PrivateView& view) const {
    const Area& part = view.part;
    const bool is_writable = (part.protection & PROT_WRITE) != 0;
    if (!is_writable) mprotect(pointer_to(part.start), part.length(), read_write);
    for (u64 done = 0; done < part.length(); done += move_step) {
        const u64 length = std::min(move_step, part.length() - done);
        if (page_calls::advise(part.start + done, length, MADV_POPULATE_WRITE))
            free_in_file(part.offset + done, length);
    }
    if (!is_writable) mprotect(pointer_to(part.start), part.length(), part.protection);
    view.settings.apply_lock(part.start, part.length());
}

}  // namespace pvroce::client

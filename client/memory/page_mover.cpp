#include "client/memory/page_mover.hpp"

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <csignal>

namespace pvroce::client {
namespace {

// The file is sparse. No offset is used twice, and a gap follows each range, so a private mapping of the file that
// is dropped or grown finds only zeros, as ordinary memory would.
constexpr u64 file_size = u64{1} << 62;
constexpr u64 gap = u64{1} << 36;
// Pages move in steps, so that each reuses those that the last one freed, and the memory is never needed twice.
constexpr u64 step = 2 << 20;
constexpr int read_write = PROT_READ | PROT_WRITE;

// A handler could write to a page between its copy and its replacement.
class NoSignals {
public:
    NoSignals() {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &previous_);
    }
    NoSignals(const NoSignals&) = delete;
    NoSignals& operator=(const NoSignals&) = delete;
    ~NoSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

private:
    sigset_t previous_{};
};

// Writers to the range wait until the descriptor is closed. The unprivileged kind of userfaultfd will not do: it
// fails the system calls of other threads that write there.
Fd hold_writers(u64 start, u64 length) {
    Fd holder{static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC))};
    if (!holder)
        holder = Fd{ioctl(Fd{open("/dev/userfaultfd", O_RDWR | O_CLOEXEC)}.get(), USERFAULTFD_IOC_NEW, O_CLOEXEC)};
    uffdio_api api{UFFD_API, UFFD_FEATURE_PAGEFAULT_FLAG_WP, 0};
    uffdio_register range{{start, length}, UFFDIO_REGISTER_MODE_WP, 0};
    uffdio_writeprotect protection{{start, length}, UFFDIO_WRITEPROTECT_MODE_WP};
    // Only pages that are present can be protected.
    const bool held = holder && madvise(pointer_to(start), length, MADV_POPULATE_WRITE) == 0 &&
                      ioctl(holder.get(), UFFDIO_API, &api) == 0 && ioctl(holder.get(), UFFDIO_REGISTER, &range) == 0 &&
                      ioctl(holder.get(), UFFDIO_WRITEPROTECT, &protection) == 0;
    return held ? std::move(holder) : Fd{};
}

template <class Transfer>
bool transfer_all(Transfer transfer, int file, u8* memory, u64 length, u64 offset) {
    for (u64 done = 0; done < length;) {
        const ssize_t count = transfer(file, memory + done, length - done, static_cast<off_t>(offset + done));
        if (count <= 0) return false;
        done += static_cast<u64>(count);
    }
    return true;
}

std::optional<Area> part_in_file(Area area, u64 offset, u64 length) {
    const u64 first = std::max(area.offset, offset);
    const u64 last = std::min(area.offset + (area.end - area.start), offset + length);
    if (first >= last) return std::nullopt;
    area.start += first - area.offset;
    area.end = area.start + (last - first);
    area.offset = first;
    return area;
}

Mapping room_for(const Area& area) {
    auto room = Mapping::zeros(area.end - area.start);
    return room ? std::move(*room) : Mapping{};
}

}  // namespace

bool PageMover::open_file() {
    if (file_) return true;
    // Growing a file past this limit raises SIGXFSZ.
    if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < file_size) return false;
    auto made = make_sealed_memfd("pvroce-memory", file_size);
    if (made && fstat(made->get(), &identity_) == 0) file_ = std::move(*made);
    return static_cast<bool>(file_);
}

std::optional<u64> PageMover::move_out(const std::vector<Area>& areas, u64 start, u64 end) {
    const u64 length = end - start;
    const auto is_movable = [this](const Area& area) {
        return area.protection == read_write && !area.shared && !area.is_stack && (area.inode == 0 || is_of_file(area));
    };
    if (!all_areas(areas, start, end, is_movable) || length + gap > file_size - unused_offset_ || !open_file())
        return std::nullopt;

    const NoSignals no_signals;
    const bool alone = is_single_threaded();
    const Fd holder = alone ? Fd{} : hold_writers(start, length);
    if (!alone && !holder) return std::nullopt;
    const u64 offset = std::exchange(unused_offset_, unused_offset_ + length + gap);
    for (u64 done = 0; done < length; done += step) {
        if (move_piece(start + done, std::min(step, length - done), offset + done)) continue;
        move_back(offset, length);
        return std::nullopt;
    }
    madvise(pointer_to(start), length, MADV_POPULATE_WRITE);
    return offset;
}

bool PageMover::move_piece(u64 start, u64 length, u64 offset) const {
    // Mapped elsewhere first, because a failed MAP_FIXED may leave a hole.
    auto shared = Mapping::shared(file(), offset, length);
    if (!shared || !transfer_all(pwrite, file(), static_cast<u8*>(pointer_to(start)), length, offset) ||
        mremap(shared->data(), length, length, MREMAP_MAYMOVE | MREMAP_FIXED, pointer_to(start)) == MAP_FAILED) {
        return false;
    }
    shared->release();
    return true;
}

bool PageMover::still_maps(const std::vector<Area>& areas, u64 start, u64 end, u64 offset) const {
    return all_areas(areas, start, end, [&](const Area& area) {
        return area.shared && is_of_file(area) && area.offset - area.start == offset - start;
    });
}

void PageMover::move_back(u64 offset, u64 length) const {
    const std::vector<Area> areas = read_areas();
    // Without the list, the pages stay where they are, which loses nothing.
    if (areas.empty()) return;
    const NoSignals no_signals;
    const bool alone = is_single_threaded();
    // Pieces of one new mapping join up again where they land.
    std::vector<Snapshot> places;
    for (const Area& area : areas) {
        if (const auto part = part_in_file(area, offset, length); part && area.shared && is_of_file(area))
            places.push_back({*part, alone ? room_for(*part) : Mapping{}});
    }
    for (u64 at = offset; at < offset + length; at += step) {
        const u64 size = std::min(step, offset + length - at);
        for (auto& [area, room] : places) {
            const auto piece = part_in_file(area, at, size);
            if (piece && !make_private(*piece, fill(room.take_front(piece->end - piece->start), piece->offset))) return;
        }
        fallocate(file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(at), static_cast<off_t>(size));
    }
}

Mapping PageMover::fill(Mapping room, u64 offset) const {
    // Cheaper than a fault for each page.
    madvise(room.data(), room.size(), MADV_POPULATE_WRITE);
    return transfer_all(pread, file(), room.data(), room.size(), offset) ? std::move(room) : Mapping{};
}

// Without a copy, it maps the same file pages privately, in one step that no other thread can come between, and
// then has the kernel copy each.
bool PageMover::make_private(const Area& area, Mapping copy) const {
    void* const place = pointer_to(area.start);
    const u64 length = area.end - area.start;
    bool done =
        copy.size() != 0 && mremap(copy.data(), length, length, MREMAP_MAYMOVE | MREMAP_FIXED, place) != MAP_FAILED;
    if (done) {
        copy.release();
    } else {
        done = mmap(place, length, read_write, MAP_PRIVATE | MAP_FIXED, file(), static_cast<off_t>(area.offset)) !=
                   MAP_FAILED &&
               madvise(place, length, MADV_POPULATE_WRITE) == 0;
    }
    mprotect(place, length, area.protection);
    return done;
}

void PageMover::before_fork() {
    if (!file_) return;
    for (const Area& area : read_areas()) {
        if (area.shared && is_of_file(area)) snapshots_.push_back({area, {}});
    }
    for (Snapshot& snapshot : snapshots_) snapshot.copy = fill(room_for(snapshot.area), snapshot.area.offset);
}

void PageMover::after_fork_in_child() {
    for (Snapshot& snapshot : snapshots_) make_private(snapshot.area, std::move(snapshot.copy));
    snapshots_.clear();
    file_ = {};
}

}  // namespace pvroce::client

#include "client/memory/buffer_pages.hpp"

#include <sys/resource.h>

#include "client/memory/process_maps.hpp"

namespace pvroce::client {
namespace {

// Those that have a file, by address. Never destroyed, because other threads may still be running at exit.
std::map<u64, const BufferPages*>& buffers_in_files() {
    static auto* const all = new std::map<u64, const BufferPages*>;
    return *all;
}

// Growing a file beyond the limit would raise SIGXFSZ, and most descriptors have to be left to the program.
bool can_spare_file(u64 size) {
    rlimit bytes{};
    rlimit descriptors{};
    const ProcessLock lock;
    return getrlimit(RLIMIT_FSIZE, &bytes) == 0 && size <= bytes.rlim_cur &&
           getrlimit(RLIMIT_NOFILE, &descriptors) == 0 && buffers_in_files().size() < descriptors.rlim_cur / 4;
}

}  // namespace

BufferPages::BufferPages(u64 size) {
    // A file is sparse, so only ordinary memory tells whether the kernel would grant this much.
    void* const trial = mmap(nullptr, size, read_write, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (trial == MAP_FAILED) return;
    munmap(trial, size);
    auto zeros = Mapping::zeros(page_ceiling(size));
    if (!zeros) return;
    mapping_ = std::move(*zeros);
    if (can_spare_file(mapping_.size())) move_to_file();
    madvise(start(), mapping_.size(), MADV_DONTFORK);
}

void BufferPages::move_to_file() {
    auto file = make_sealed_memfd("pvroce-buffer", mapping_.size());
    if (!file) return;
    auto shared = Mapping::shared(file->get(), 0, mapping_.size());
    if (!shared) return;
    mapping_ = std::move(*shared);
    file_.adopt(std::move(*file));
    const ProcessLock lock;
    auto& all = buffers_in_files();
    const auto address = reinterpret_cast<u64>(start());
    // In a child, the parent's buffers are still listed.
    all.erase(all.lower_bound(address), all.lower_bound(address + mapping_.size()));
    all[address] = this;
}

BufferPages::~BufferPages() {
    // A child may have something else at these addresses.
    const u64 address = reinterpret_cast<u64>(process_ == getpid() ? start() : mapping_.release().data());
    const ProcessLock lock;
    const auto found = buffers_in_files().find(address);
    if (found != buffers_in_files().end() && found->second == this) buffers_in_files().erase(found);
}

std::optional<FilePlace> BufferPages::find(u64 address, u64 length) {
    u64 base = 0;
    int file = -1;
    {
        const ProcessLock lock;
        const auto next = buffers_in_files().upper_bound(address);
        if (length == 0 || next == buffers_in_files().begin()) return std::nullopt;
        const BufferPages& buffer = *std::prev(next)->second;
        base = std::prev(next)->first;
        if (contains(base, buffer.mapping_.size(), address, length) && buffer.process_ == getpid())
            file = buffer.file_.get();
    }
    if (file < 0) return std::nullopt;
    // The program may have mapped something else over the buffer.
    const auto is_the_file = [base, id = FileId::of(file)](const Area& area) {
        return area.shared && FileId{area.device, area.inode} == id && area.start - area.offset == base;
    };
    const std::vector<Area> areas = read_areas(address + length);
    if (!all_areas(areas, address, address + length, is_the_file)) return std::nullopt;
    return FilePlace{file, page_floor(address) - base};
}

}  // namespace pvroce::client

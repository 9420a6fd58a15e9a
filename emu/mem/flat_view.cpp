#include "emu/mem/flat_view.hpp"

#include <condition_variable>
#include <fstream>

#include "emu/base/fail.hpp"

namespace pvroce::mem {
namespace {

// Views share half of the mappings that the kernel allows a process, so that nothing else runs short.
class MappingAllowance {
public:
    static u64 total() {
        static const u64 half = [] {
            u64 allowed = 65'530;
            std::ifstream{"/proc/sys/vm/max_map_count"} >> allowed;
            return allowed / 2;
        }();
        return half;
    }

    explicit MappingAllowance(u64 count) : count_{count} {
        std::unique_lock lock{mutex};
        returned.wait(lock, [count] { return taken + count <= total(); });
        taken += count;
    }
    MappingAllowance(const MappingAllowance&) = delete;
    MappingAllowance& operator=(const MappingAllowance&) = delete;
    ~MappingAllowance() {
        const std::lock_guard lock{mutex};
        taken -= count_;
        returned.notify_all();
    }

private:
    static inline std::mutex mutex;
    static inline std::condition_variable returned;
    static inline u64 taken = 0;

    u64 count_;
};

// Gives none if any is missing.
std::vector<Bytes> runs_of(MrCursor place, u64 length) {
    std::vector<Bytes> runs;
    for (u64 done = 0; done < length; done += runs.back().size()) {
        const Extent piece = place.layout->locate(place.position + done, length - done);
        if (piece.data == nullptr) return {};
        runs.emplace_back(piece.data, piece.length);
    }
    return runs;
}

}  // namespace

bool is_mapped(MrCursor place, u64 length) { return !runs_of(place, length).empty(); }

// An unaligned range touches one more page.
u64 longest_flat_view() { return (MappingAllowance::total() - 1) * page_size; }

Result<> with_flat_view(MrCursor place, u64 length, const std::function<Result<>(Bytes)>& use) {
    const u64 lead = place.position % page_size;
    const u64 size = divide_up(lead + length, page_size) * page_size;
    const std::vector<Bytes> runs = runs_of({place.layout, place.position - lead}, size);
    if (runs.empty()) return fail(Cause::memory_fault, "the MR's pages are not in the guest's RAM");
    if (runs.size() == 1) return use(runs[0].subspan(lead, length));
    if (runs.size() > MappingAllowance::total()) {
        return fail(Cause::limit_reached, "an MR lies in {} pieces, and the most is {}: raise vm.max_map_count",
                    runs.size(), MappingAllowance::total());
    }
    const MappingAllowance allowance{runs.size()};
    PVROCE_LET(view, Mapping::zeros(size));
    u8* next = view.data();
    for (const Bytes run : runs) {
        // An old size of 0 asks for a second mapping of the same shared pages.
        if (mremap(run.data(), 0, run.size(), MREMAP_MAYMOVE | MREMAP_FIXED, next) == MAP_FAILED)
            return system_failure("mapping an MR's pages side by side");
        next += run.size();
    }
    return use({view.data() + lead, length});
}

}  // namespace pvroce::mem

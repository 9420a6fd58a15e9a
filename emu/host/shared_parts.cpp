#include "emu/host/shared_parts.hpp"

#include "emu/base/fail.hpp"
#include "emu/mem/kernel_page.hpp"

namespace pvroce::host {
namespace {

// A quarter of the kernel's usual limit, so that MRs can never keep the daemon from mapping anything else.
constexpr u32 most_mappings = 16'384;
std::atomic<u32> mappings{0};

}  // namespace

Result<std::vector<mem::MappedPart>> map_shared_parts(const Exchange& exchange) {
    using abi::host::SharedPart;
    std::vector<mem::MappedPart> parts;
    if (exchange.tail.empty()) return parts;
    const u64 file_size = exchange.fds.size() == 1 ? safely_mappable_size(exchange.fds[0].get()) : 0;
    if (file_size == 0 || exchange.tail.size() % sizeof(SharedPart) != 0 ||
        exchange.tail.size() > abi::host::most_shared_parts * sizeof(SharedPart)) {
        return fail(Cause::bad_argument, "an MR's shared parts are not a short list in one sealed memfd");
    }
    for (u64 at = 0, end = 0; at < exchange.tail.size(); at += sizeof(SharedPart)) {
        const auto part = load<SharedPart>(&exchange.tail[at]);
        if ((part.address | part.length | part.file_offset) % mem::kernel_page_size() != 0 ||
            !contains(end, abi::host::largest_mr * 2 - end, part.address, part.length) ||
            !contains(0, file_size, part.file_offset, part.length)) {
            return fail(Cause::bad_argument, "an MR's shared part at {:#x} is out of order or outside its file",
                        part.address);
        }
        end = part.address + part.length;
        auto mapping = mappings < most_mappings ? Mapping::shared(exchange.fds[0].get(), part.file_offset, part.length)
                                                : Mapping{};
        if (!mapping || mapping->size() == 0) break;
        const Bytes bytes{mapping->data(), mapping->size()};
        madvise(bytes.data(), bytes.size(), MADV_DONTDUMP);
        // Here on a worker, rather than a fault at a time on a poll core. The bound limits what a sparse file costs.
        constexpr u64 most_populated = u64{1} << 30;
        madvise(bytes.data(), std::min(bytes.size(), most_populated), MADV_POPULATE_WRITE);
        ++mappings;
        parts.push_back({part.address, bytes, {new Mapping{std::move(*mapping)}, [](const Mapping* done) {
                                                   delete done;
                                                   --mappings;
                                               }}});
    }
    return parts;
}

abi::direct::Memory describe_memory(const abi::host::RegisterMr& command, const Exchange& exchange) {
    using abi::host::SharedPart;
    SharedPart largest{};
    for (u64 at = 0; at < exchange.tail.size(); at += sizeof(SharedPart)) {
        if (const auto part = load<SharedPart>(&exchange.tail[at]); part.length > largest.length) largest = part;
    }
    struct stat file{};
    if (largest.length != 0) fstat(exchange.fds[0].get(), &file);
    return {command.address,     command.registered_at, largest.address, largest.length,
            largest.file_offset, file.st_ino,           command.file};
}

}  // namespace pvroce::host

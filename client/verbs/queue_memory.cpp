#include "client/verbs/queue_memory.hpp"

#include "emu/mem/kernel_page.hpp"

namespace pvroce::client {
namespace {

// Each new segment doubles the memory, until segments reach this size. Only a queue that needs a larger one gets it.
constexpr u64 largest_usual_segment = u64{64} << 20;

// Positions in the free list. The segments lie far apart there, so that no free range spans two.
constexpr u32 offset_bits = 40;
u64 position_of(u32 segment, u64 offset = 0) { return u64{segment} << offset_bits | offset; }

// No two queues share a page of the kernel's, so that freeing one's memory cannot clear part of another.
u64 bytes_for(u32 pages) { return mem::page_ceiling(pages * page_size); }

}  // namespace

bool QueueMemory::open(const Fd& first_segment) {
    if (!map_segment(0, first_segment, abi::host::first_segment_bytes)) return false;
    const u64 start = mem::page_ceiling(abi::host::queues_offset);
    free_.give(position_of(0, start), abi::host::first_segment_bytes - start);
    return true;
}

void QueueMemory::close() {
    const ProcessLock lock;
    for (Mapping& segment : segments_) segment = {};
    free_ = {};
}

void QueueMemory::detach() {
    for (const Mapping& segment : segments_) {
        if (segment.size() != 0) segment.detach();
    }
    // Another thread may have been half way through changing it.
    std::construct_at(&free_);
}

Outcome<QueuePlace> QueueMemory::allocate(Link& link, u32 pages) {
    const u64 bytes = bytes_for(pages);
    auto position = free_.take(bytes);
    if (!position) {
        const u64 least = abi::host::whole_segment_units(bytes);
        const u64 wanted = std::max(least, std::min(mapped_bytes_, largest_usual_segment));
        int error = add_segment(link, least, wanted);
        // The program may be close to its limit on address space, or on locked memory.
        if (error == EAGAIN && wanted != least) error = add_segment(link, least, least);
        if (error != 0) return tl::unexpected{error == EAGAIN ? ENOMEM : error};
        position = free_.take(bytes);
        if (!position) return tl::unexpected{ENOMEM};
    }
    const auto segment = static_cast<u32>(*position >> offset_bits);
    if (segment == spare_) spare_ = 0;
    return QueuePlace{segment, static_cast<u32>((*position - position_of(segment)) / page_size), pages};
}

void QueueMemory::release(Link& link, QueuePlace place) {
    const u64 bytes = bytes_for(place.pages);
    // The kernel does not free locked pages, such as those of a program that has called mlockall().
    if (madvise(at(place), bytes, MADV_REMOVE) != 0) std::memset(at(place), 0, bytes);
    const u64 size = segments_[place.segment].size();
    if (free_.give(position_of(place.segment, place.first_page * page_size), bytes) != size) return;
    // Of two empty segments, the smaller stays.
    const bool stays = size <= (spare_ != 0 ? segments_[spare_].size() : largest_usual_segment);
    if (const u32 unwanted = stays ? std::exchange(spare_, place.segment) : place.segment)
        remove_segment(link, unwanted);
}

bool QueueMemory::map_segment(u32 segment, const Fd& file, u64 bytes) {
    const ProcessLock lock;
    auto mapping = Mapping::shared(file.get(), 0, bytes);
    if (!mapping) return false;
    madvise(mapping->data(), bytes, MADV_DONTDUMP);
    segments_.at(segment) = std::move(*mapping);
    mapped_bytes_ += bytes;
    return true;
}

// Gives an errno or 0. EAGAIN means that the daemon made the segment, but this process could not map it.
int QueueMemory::add_segment(Link& link, u64 least_bytes, u64 wanted_bytes) {
    Extras extras;
    const auto added = link.call(abi::host::AddSegment{least_bytes, wanted_bytes}, &extras);
    if (!added) return added.error();
    if (extras.reply_fds.empty() || !map_segment(added->segment, extras.reply_fds[0], added->bytes)) {
        link.destroy(abi::host::RemoveSegment{added->segment});
        return extras.reply_fds.empty() ? EMFILE : EAGAIN;
    }
    free_.give(position_of(added->segment), added->bytes);
    return 0;
}

// If the daemon refuses, the segment stays in use for later queues.
void QueueMemory::remove_segment(Link& link, u32 segment) {
    if (link.destroy(abi::host::RemoveSegment{segment}) != 0) return;
    mapped_bytes_ -= free_.remove(position_of(segment));
    const ProcessLock lock;
    segments_[segment] = {};
}

}  // namespace pvroce::client

// The memory that ibv_alloc_buf() gives. It is in a file from the start, so the daemon can map it and nothing moves.
#pragma once

#include <optional>

#include "client/descriptor.hpp"
#include "emu/base/mapping.hpp"

namespace pvroce::client {

struct FilePlace {
    int file;
    u64 offset;
};

// A forked child does not inherit the pages, so it can neither see nor disturb what the parent transfers.
class BufferPages {
public:
    // They are ordinary memory if the process cannot spare a file. Without any memory, start() is null.
    explicit BufferPages(u64 size);
    BufferPages(const BufferPages&) = delete;
    BufferPages& operator=(const BufferPages&) = delete;
    ~BufferPages();

    [[nodiscard]] u8* start() const { return mapping_.data(); }

    // Where the first page of a range is, if all of the range is in one buffer's file. It takes the ProcessLock, so the
    // caller must not hold a PagesLock.
    static std::optional<FilePlace> find(u64 address, u64 length);

private:
    void move_to_file();

    Mapping mapping_;
    Descriptor file_;
    pid_t process_ = getpid();
};

}  // namespace pvroce::client

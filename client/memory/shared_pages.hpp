// Which of an MR's pages the daemon can map, rather than copy by address.
#pragma once

#include <vector>

#include "emu/abi/host.hpp"
#include "emu/base/fd.hpp"

namespace pvroce::client {

// Lasts as long as the MR. In map mode, pages that it alone covers wholly are moved to shared memory, and go back
// when the last MR that touches them has gone.
class SharedPages {
public:
    SharedPages(u64 address, u64 length);
    SharedPages(const SharedPages&) = delete;
    SharedPages& operator=(const SharedPages&) = delete;
    ~SharedPages();

    [[nodiscard]] bool cover_all() const;

    std::vector<abi::host::SharedPart> parts;
    // The file that holds the parts, which stays someone else's.
    int file = -1;

private:
    u64 start_;
    u64 end_;
    // The process in which the pages are counted, if any. A forked child inherits no counts.
    pid_t counted_in_ = 0;
};

}  // namespace pvroce::client

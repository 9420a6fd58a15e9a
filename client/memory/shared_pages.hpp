// Which of an MR's pages the daemon can map, rather than copy by address.
#pragma once

#include <functional>
#include <vector>

#include "client/memory/buffer_pages.hpp"
#include "client/memory/page_calls.hpp"
#include "emu/abi/host/protocol.hpp"

namespace pvroce::client {

class Ledger;

// In map mode, it keeps out fork() and all other registrations, so that they see an MR either before a command to the
// daemon or after it. A thread may hold several. In copy mode it does nothing.
class PagesLock {
public:
    PagesLock();
    PagesLock(const PagesLock&) = delete;
    PagesLock& operator=(const PagesLock&) = delete;
    ~PagesLock();

    // Null in copy mode.
    [[nodiscard]] Ledger* ledger() const { return ledger_; }

private:
    Ledger* ledger_ = nullptr;
};

// Lasts as long as the MR. In map mode, pages that it alone covers wholly are moved to shared memory, and go back
// when the last MR that touches them has gone.
class SharedPages {
public:
    // `in_buffer` is what BufferPages::find() gave for the range.
    SharedPages(const void* owner, u64 address, u64 length, std::optional<FilePlace> in_buffer);
    // An MR of on-demand paging follows whatever is mapped at its addresses, so it shares no page. While it lasts, no
    // other MR's pages move, because the daemon may be copying to them.
    struct OnDemand {};
    SharedPages(const void* owner, OnDemand /*kind*/);
    SharedPages(const SharedPages&) = delete;
    SharedPages& operator=(const SharedPages&) = delete;
    ~SharedPages();

    // For when the daemon has let go of all of one owner's MRs.
    static void release_all_of(const void* owner);

    [[nodiscard]] bool cover_all() const;
    [[nodiscard]] const void* owner() const { return owner_; }
    [[nodiscard]] u64 address() const { return address_; }
    [[nodiscard]] u64 length() const { return length_; }
    // The bounds of the pages that it touches.
    [[nodiscard]] u64 start() const { return page_floor(address_); }
    [[nodiscard]] u64 end() const { return length_ != 0 ? page_ceiling(address_ + length_) : start(); }

    std::vector<abi::host::SharedPart> parts;
    // The file that holds the parts, which stays someone else's.
    int file = -1;
    // Has the daemon let go of the parts and reach the whole MR by address, and gives whether it has.
    std::function<bool(bool is_remapping)> copy_from_now_on = [](bool) { return false; };

private:
    const void* owner_;
    u64 address_;
    u64 length_;
    bool is_on_demand_ = false;
};

// A real device pins the pages of its MRs, and would keep the old ones if they moved. None moves between these calls.
void add_foreign_registration(const void* registration);
void remove_foreign_registration(const void* registration);

}  // namespace pvroce::client

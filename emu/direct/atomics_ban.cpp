#include "emu/direct/atomics_ban.hpp"

#include "emu/direct/exports.hpp"

namespace pvroce::direct {
namespace {

// The mutex is held until the libraries have left their atomics, so that a second ban waits for that too.
std::mutex ban_mutex;
u64 bans = 0;
std::vector<std::weak_ptr<Exports>> informed;

void inform_all() {
    for (const std::weak_ptr<Exports>& each : informed) {
        if (const std::shared_ptr<Exports> exports = each.lock()) exports->allow_atomics(bans == 0);
    }
}

}  // namespace

AtomicsBan::AtomicsBan() {
    const std::lock_guard lock{ban_mutex};
    if (bans++ == 0) inform_all();
}

AtomicsBan::~AtomicsBan() {
    const std::lock_guard lock{ban_mutex};
    if (--bans == 0) inform_all();
}

void AtomicsBan::inform(const std::shared_ptr<Exports>& exports) {
    const std::lock_guard lock{ban_mutex};
    std::erase_if(informed, [](const std::weak_ptr<Exports>& each) { return each.expired(); });
    informed.push_back(exports);
    exports->allow_atomics(bans == 0);
}

}  // namespace pvroce::direct

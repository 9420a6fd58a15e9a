#include "client/verbs/fallback.hpp"

#include <array>
#include <cstdlib>

#include "client/entry.hpp"
#include "emu/base/bytes.hpp"

namespace pvroce::client {
namespace {

// A table of our own cannot do: an unknown operation may fail by returning 0, as a null pointer, or by returning
// anything else, as an errno. So we have libibverbs make a blank context, as it does for its providers, and keep the
// table. The function is private, but has had this signature since rdma-core 18.
using MakeContext = void* (*)(ibv_device* device, int cmd_fd, std::size_t size, void* offset, u32 driver_id);

// libibverbs counts references in private fields beyond the end of the device.
struct BlankDevice {
    ibv_device device;
    std::array<u8, 1024> zeros;
};

// A verbs_context grows at its front with each release. Its end is fixed, and holds its size and then the device.
verbs_ex_private* find_private_pointer(const u8* blank, std::size_t room, const ibv_device* device) {
    constexpr std::size_t size_from_end = sizeof(verbs_context) - offsetof(verbs_context, sz);
    constexpr std::size_t private_from_end = sizeof(verbs_context) - offsetof(verbs_context, priv);
    for (std::size_t size = private_from_end; size <= room; size += sizeof(void*)) {
        const u8* const end = blank + size;
        if (load<std::size_t>(end - size_from_end) == size && load<void*>(end - sizeof(ibv_context)) == device)
            return static_cast<verbs_ex_private*>(load<void*>(end - private_from_end));
    }
    return nullptr;
}

verbs_ex_private* make_default_operations() {
    const auto make_context = PVROCE_NEXT_AS(MakeContext, "_verbs_init_and_alloc_context");
    if (make_context == nullptr) return nullptr;
    // Ten times what rdma-core 65 needs.
    constexpr std::size_t room = 8192;
    BlankDevice blank_device{};
    void* const blank = make_context(&blank_device.device, -1, room, nullptr, 0);
    if (blank == nullptr) return nullptr;
    verbs_ex_private* const operations = find_private_pointer(static_cast<u8*>(blank), room, &blank_device.device);
    std::free(blank);
    return operations;
}

}  // namespace

// It takes no lock, so a fork cannot leave one held.
verbs_ex_private* default_operations() {
    static constinit std::atomic<verbs_ex_private*> shared{nullptr};
    verbs_ex_private* known = shared;
    if (known != nullptr) return known;
    verbs_ex_private* const made = make_default_operations();
    if (shared.compare_exchange_strong(known, made)) return made;
    std::free(made);
    return known;
}

}  // namespace pvroce::client

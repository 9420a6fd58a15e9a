// Listing, opening and closing the device. Real devices follow ours in the list, and their calls pass through.
#include "client/verbs/context.hpp"

namespace pvroce::client {
namespace {

struct PaddedDevice {
    ibv_device device;
    // Providers' own libraries look past the end to see whether a device is theirs.
    std::array<u8, 1024> zeros;
};

constinit PaddedDevice padded{{{},
                               IBV_NODE_CA,
                               IBV_TRANSPORT_IB,
                               "pvroce0",
                               "pvroce0",
                               "/sys/class/infiniband/pvroce0",
                               "/sys/class/infiniband/pvroce0"},
                              {}};
constinit std::atomic<u64> device_guid{0};

// The program's own pointer leads into the middle of a context, which valgrind would report as possibly lost. This is
// under the ProcessLock, and is never destroyed.
std::set<const Context*>& open_contexts() {
    static auto* const all = new std::set<const Context*>;
    return *all;
}

// Garbage collectors close a device before they destroy its objects, which still point to it.
void keep_for_a_while(Context* closed) {
    static constinit std::array<std::atomic<Context*>, 1024> kept{};
    static constinit std::atomic<u32> count{0};
    delete kept[count++ % kept.size()].exchange(closed);
}

}  // namespace

bool is_ours(const ibv_device* device) { return device == &padded.device; }

PVROCE_EXPORT ibv_device** ibv_get_device_list(int* num_devices) {
    const sanitizers::Unchecked unchecked{num_devices};
    int real_count = 0;
    const auto list_real = PVROCE_NEXT(ibv_get_device_list);
    ibv_device** const real = list_real != nullptr ? list_real(&real_count) : nullptr;
    // Some programs free the list with free(), so the real devices keep their references for good.
    auto** const list = static_cast<ibv_device**>(std::calloc(real_count + 2, sizeof(void*)));
    int size = 0;
    if (list != nullptr) {
        if (const auto description = Link{}.call(abi::host::Describe{})) {
            device_guid = description->guid;
            list[size++] = &padded.device;
        }
        for (int i = 0; i < real_count; ++i) list[size++] = real[i];
    }
    std::free(real);
    if (num_devices != nullptr) *num_devices = size;
    return list;
}

PVROCE_EXPORT void ibv_free_device_list(ibv_device** list) { std::free(list); }

PVROCE_EXPORT __be64 ibv_get_device_guid(ibv_device* device) {
    return is_ours(device) ? device_guid.load() : PVROCE_NEXT(ibv_get_device_guid)(device);
}

// The kernel has no index for it.
PVROCE_EXPORT int ibv_get_device_index(ibv_device* device) {
    return is_ours(device) ? -1 : PVROCE_NEXT(ibv_get_device_index)(device);
}

PVROCE_EXPORT ibv_context* ibv_open_device(ibv_device* device) {
    const sanitizers::Unchecked unchecked;
    if (!is_ours(device)) return PVROCE_NEXT(ibv_open_device)(device);
    try {
        auto context = std::make_unique<Context>();
        if (const int error = context->open(device)) {
            context.reset();
            return no_object(error);
        }
        const ProcessLock lock;
        open_contexts().insert(context.get());
        return &context.release()->context;
    } catch (const std::bad_alloc&) {
        return no_object(ENOMEM);
    }
}

PVROCE_EXPORT int ibv_close_device(ibv_context* context) {
    const sanitizers::Unchecked unchecked;
    if (!is_ours(context)) return PVROCE_NEXT(ibv_close_device)(context);
    context_of(context).close();
    keep_for_a_while(&context_of(context));
    const ProcessLock lock;
    open_contexts().erase(&context_of(context));
    return 0;
}

}  // namespace pvroce::client

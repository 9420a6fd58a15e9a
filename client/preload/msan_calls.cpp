#include "client/preload/msan_calls.hpp"

#include <infiniband/verbs.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "client/entry.hpp"

namespace pvroce::client {
namespace {

struct CmCall {
    std::string_view name;
    // For each argument that points to a result, the result's size.
    std::array<std::size_t, 4> outputs{};
};

constexpr std::size_t pointer = sizeof(void*);
constexpr auto cm_calls = std::to_array<CmCall>({
    {"rdma_create_id", {0, pointer}},
    {"rdma_create_ep", {pointer}},
    {"rdma_get_cm_event", {0, pointer}},
    {"rdma_get_request", {0, pointer}},
    {"rdma_get_devices", {sizeof(int)}},
    {"rdma_getaddrinfo", {0, 0, 0, pointer}},
    {"rdma_query_addrinfo", {0, pointer}},
    {"rdma_init_qp_attr", {0, sizeof(ibv_qp_attr), sizeof(int)}},
    {"rdma_get_remote_ece", {0, sizeof(ibv_ece)}},
    {"rdma_accept"},
    {"rdma_ack_cm_event"},
    {"rdma_bind_addr"},
    {"rdma_connect"},
    {"rdma_create_event_channel"},
    {"rdma_create_qp"},
    {"rdma_create_qp_ex"},
    {"rdma_create_srq"},
    {"rdma_create_srq_ex"},
    {"rdma_destroy_ep"},
    {"rdma_destroy_id"},
    {"rdma_disconnect"},
    {"rdma_establish"},
    {"rdma_join_multicast"},
    {"rdma_join_multicast_ex"},
    {"rdma_leave_multicast"},
    {"rdma_listen"},
    {"rdma_migrate_id"},
    {"rdma_notify"},
    {"rdma_reject"},
    {"rdma_reject_ece"},
    {"rdma_resolve_addr"},
    {"rdma_resolve_addrinfo"},
    {"rdma_resolve_route"},
    {"rdma_set_option"},
    {"rdma_write_cm_event"},
});

// Each takes up to five integers or pointers, which one signature can pass on unchanged.
using CmFunction = std::intptr_t (*)(void*, void*, void*, void*, void*);
constinit std::array<std::atomic<CmFunction>, cm_calls.size()> real_cm_calls{};

template <std::size_t Index>
std::intptr_t call_unchecked(void* a, void* b, void* c, void* d, void* e) {
    const sanitizers::Unchecked unchecked;
    const std::intptr_t result = real_cm_calls[Index].load()(a, b, c, d, e);
    for (std::size_t at = 0; const void* const argument : {a, b, c, d}) {
        if (const std::size_t size = cm_calls[Index].outputs[at++]) sanitizers::mark_initialised(argument, size);
    }
    return result;
}

constexpr auto wrappers = []<std::size_t... Index>(std::index_sequence<Index...>) {
    return std::array<CmFunction, cm_calls.size()>{call_unchecked<Index>...};
}(std::make_index_sequence<cm_calls.size()>{});

void* allocate_initialised(std::size_t size) { return std::calloc(1, size); }

}  // namespace

void* wrap_for_msan(const Import& import) {
    const std::string_view name = import.name;
    if (is_file(import.file, "librdmacm") || is_file(import.file, "libibverbs"))
        return name == "malloc" ? reinterpret_cast<void*>(allocate_initialised) : nullptr;
    const auto* const call = std::ranges::find(cm_calls, name, &CmCall::name);
    void* const real = call != cm_calls.end() ? next_dlsym()(import.handle, import.name) : nullptr;
    if (!lies_in(real, "librdmacm")) return nullptr;
    real_cm_calls[call - cm_calls.begin()] = reinterpret_cast<CmFunction>(real);
    return reinterpret_cast<void*>(wrappers[call - cm_calls.begin()]);
}

}  // namespace pvroce::client

// Each command by the verb that programs know it as.
#pragma once

#include "emu/abi/host/protocol.hpp"

namespace pvroce::pvrdma {

constexpr std::string_view verb_of(abi::Command command) {
    constexpr std::array common{
        "ibv_query_port", "ibv_query_pkey",  "ibv_alloc_pd",     "ibv_dealloc_pd", "ibv_reg_mr",     "ibv_dereg_mr",
        "ibv_create_cq",  "ibv_resize_cq",   "ibv_destroy_cq",   "ibv_create_qp",  "ibv_modify_qp",  "ibv_query_qp",
        "ibv_destroy_qp", "ibv_open_device", "ibv_close_device", "adding a GID",   "removing a GID", "ibv_create_srq",
        "ibv_modify_srq", "ibv_query_srq",   "ibv_destroy_srq"};
    constexpr std::array extensions{"ibv_get_device_list",
                                    "ibv_query_gid",
                                    "resolving an address",
                                    "ibv_open_device",
                                    "ibv_create_comp_channel",
                                    "ibv_destroy_comp_channel",
                                    "ibv_create_cq",
                                    "ibv_resize_cq",
                                    "ibv_modify_srq",
                                    "ibv_reg_mr",
                                    "ibv_alloc_mw",
                                    "ibv_dealloc_mw",
                                    "ibv_attach_mcast",
                                    "ibv_detach_mcast",
                                    "rdma_create_event_channel",
                                    "rdma_cm",
                                    "rdma_get_cm_event",
                                    "rdma_migrate_id",
                                    "a verb",
                                    "making room for a queue",
                                    "freeing a queue's memory",
                                    "ibv_create_cq",
                                    "ibv_resize_cq",
                                    "ibv_create_srq",
                                    "ibv_modify_srq",
                                    "ibv_create_qp",
                                    "opening the library path",
                                    "a netlink request",
                                    "reading the counters"};
    constexpr u32 first = raw(abi::host::Extension::describe);
    static_assert(common.size() == raw(abi::Command::destroy_srq) + 1 &&
                  extensions.size() == raw(abi::host::Extension::refresh_counters) - first + 1);
    if (raw(command) < common.size()) return common[raw(command)];
    return raw(command) - first < extensions.size() ? extensions[raw(command) - first] : "an unknown command";
}

}  // namespace pvroce::pvrdma

// The arguments of the MR verbs that are newer than some of the headers that we build with.
#pragma once

#include <infiniband/verbs.h>

#include "client/memory/buffer_pages.hpp"

namespace pvroce::client {

// What ibv_alloc_buf() gives. A program sees only the pointer, so libibverbs' own come here under this type too.
struct Buffer {
    // ibv_free_buf() is given nothing else by which to tell the device. No other handle starts with this address.
    static constexpr char marker = 0;
    static bool is_ours(const Buffer* buffer) {
        return load<const char*>(reinterpret_cast<const u8*>(buffer)) == &marker;
    }

    const char* mark = &marker;
    std::size_t size;
    const ibv_pd* pd;
    BufferPages pages{size};
};

// struct ibv_mr_init_attr. An older caller's ends sooner, so a field may be read only if the mask names it.
struct MrAttributes {
    static constexpr u64 has_iova = 1 << 0;
    static constexpr u64 has_address = 1 << 1;
    static constexpr u64 has_fd = 1 << 2;
    static constexpr u64 has_fd_offset = 1 << 3;
    static constexpr u64 has_dma_handle = 1 << 4;
    static constexpr u64 has_buffer = 1 << 5;
    static constexpr u64 known_fields = (has_buffer << 1) - 1;

    std::size_t length;
    int access;
    u64 mask;
    u64 iova;
    void* address;
    int fd;
    u64 fd_offset;
    void* dma_handle;
    Buffer* buffer;
};
static_assert(sizeof(MrAttributes) == 72);

}  // namespace pvroce::client

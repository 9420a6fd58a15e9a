// What the library path asks of the process that it runs in.
#pragma once

#include <memory>

#include "emu/abi/host/direct.hpp"

namespace pvroce::client::direct {

class Host {
public:
    virtual ~Host() = default;

    virtual void ring_doorbell(u32 qp_handle) = 0;
    // Whether this program can still read, or write, bytes of its own MR without a fault.
    virtual bool can_touch(const abi::direct::Memory& memory, u64 address, u64 length, bool writes) = 0;
    virtual Time now() { return Clock::now(); }
    // Maps the shared part of one of the peer's MRs, or gives null.
    virtual std::shared_ptr<u8> map_shared_part(pid_t peer, const abi::direct::Memory& memory);
    // As process_vm_writev(), or process_vm_readv().
    virtual ssize_t transfer(pid_t peer, bool writes, std::span<const iovec> local, std::span<const iovec> remote) {
        return (writes ? process_vm_writev : process_vm_readv)(peer, local.data(), local.size(), remote.data(),
                                                               remote.size(), 0);
    }
};

}  // namespace pvroce::client::direct

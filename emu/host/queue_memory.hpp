// The shared memory that holds one host client's doorbells and rings.
#pragma once

#include "emu/abi/host/protocol.hpp"
#include "emu/pvrdma/verbs.hpp"

namespace pvroce::host {

class QueueMemory {
public:
    // Also gives the file, for the client to map.
    static Result<std::unique_ptr<QueueMemory>> create(u64 size, Fd& file) {
        PVROCE_LET(made, make_sealed_memfd("pvroce-rings", size));
        file = std::move(made);
        auto memory = std::make_unique<QueueMemory>();
        PVROCE_TRY(memory->ram.map({}, size, file.get(), 0));
        return memory;
    }

    [[nodiscard]] u8* at(u64 offset) const { return ram.find(GuestAddress{offset}, 1).data(); }
    [[nodiscard]] abi::Doorbells* doorbells() const { return reinterpret_cast<abi::Doorbells*>(at(0)); }

    [[nodiscard]] pvrdma::QueueConventions conventions() const {
        return {abi::host_layout, true,
                [this](GuestAddress start, u32 pages) { return mem::RingMemory::from_range(ram, start, pages); },
                [this](u32 handle, u8*) -> abi::SharedWord& {
                    return abi::word_at(at(abi::host::status_offset(handle)), 0);
                },
                [](u32, u8* header) -> abi::SharedWord& { return abi::word_at(header, abi::host_arm_offset); }};
    }

    mem::SharedRam ram;
};

}  // namespace pvroce::host

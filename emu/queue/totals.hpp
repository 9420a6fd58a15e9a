// Counts requests that go without frames, as if they had been frames.
#pragma once

#include "emu/abi/host/direct.hpp"
#include "emu/queue/opcodes.hpp"

namespace pvroce::queue {

struct Totals : std::array<u64, abi::direct::totals> {
    // For a SEND, a WRITE or a READ, or for whole packets of one. `mtu_shift` is the path MTU's power of two.
    void add(const Opcode& opcode, u32 size, u32 mtu_shift, bool is_first = true, bool is_last = true) {
        using enum abi::direct::Total;
        constexpr u32 reth = 16;
        constexpr u32 word = 4;
        Totals& total = *this;
        const u32 packets = size == 0 ? 1 : ((size - 1) >> mtu_shift) + 1;
        const u32 padded = (size + word - 1) & ~(word - 1);
        total[psns] += packets;
        total[messages] += is_last ? 1 : 0;
        total[request_bytes] += is_first && opcode.operation != Operation::send ? reth : 0;
        if (opcode.operation == Operation::read) {
            total[requests] += is_first ? 1 : 0;
            total[responses] += packets;
            // The first and the last response have an AETH.
            total[response_bytes] += padded + word * std::min(packets, u32{is_first} + u32{is_last});
        } else {
            total[requests] += packets;
            total[request_bytes] += padded + (is_last && opcode.word != Word::none ? word : 0);
        }
    }

    void add_atomic() {
        using enum abi::direct::Total;
        constexpr u32 atomic_eth = 28;
        constexpr u32 aeth_and_result = 12;
        for (const auto total : {psns, messages, requests, responses}) ++(*this)[total];
        (*this)[request_bytes] += atomic_eth;
        (*this)[response_bytes] += aeth_and_result;
    }

    // For the one thread that may write a flow's totals at present.
    void add_to(abi::direct::Flow& flow) const {
        for (u32 index = 0; index < size(); ++index) {
            std::atomic<u64>& shared = flow.totals[index];
            shared.store(shared.load(std::memory_order_relaxed) + (*this)[index], std::memory_order_relaxed);
        }
    }

    // Gives what a flow's totals have gained on these, which then catch up with them.
    Totals catch_up(const abi::direct::Flow& flow) {
        Totals gained{};
        for (u32 index = 0; index < size(); ++index) {
            const u64 now = flow.totals[index].load(std::memory_order_relaxed);
            gained[index] = now - std::exchange((*this)[index], now);
        }
        return gained;
    }
};

}  // namespace pvroce::queue

// How a poll core learns of new work. A host program rings in shared memory; for a guest, the control thread does.
#pragma once

#include "emu/abi/limits.hpp"
#include "emu/abi/ring.hpp"

namespace pvroce::abi {

// The bits of a QP's status word, which only the device writes.
namespace qp_status {
inline constexpr u32 core_mask = 0xff;
inline constexpr u32 exists = 1U << 8;
// The core will look at the send ring again, so a post needs no doorbell.
inline constexpr u32 sq_no_notify = 1U << 9;
// Receives are being flushed, or handed to a card, so posting one needs a doorbell.
inline constexpr u32 rq_needs_doorbell = 1U << 10;

constexpr bool send_needs_doorbell(u32 status) { return (status & sq_no_notify) == 0; }
constexpr bool recv_needs_doorbell(u32 status) { return (status & rq_needs_doorbell) != 0; }
}  // namespace qp_status

// The bits of a CQ's arm word. The driver sets them, and the device clears them as it notifies.
namespace cq_arm {
inline constexpr u32 solicited = 1U << 0;
inline constexpr u32 any = 1U << 1;
}  // namespace cq_arm

// One client's doorbells on one core: a bit for each QP handle. It cannot overflow, and an idle one costs one load.
class alignas(64) Doorbells {
public:
    // Returns whether the caller has to wake the core.
    [[nodiscard]] bool ring(u32 handle) {
        const u32 group = handle / 64 % groups;
        bits_[group][handle / (64 * groups)].fetch_or(u64{1} << handle % 64);
        summary_.fetch_or(u64{1} << group);
        return asleep_.load() != 0 && asleep_.exchange(0) != 0;
    }

    [[nodiscard]] bool rung() const { return summary_.load() != 0; }
    void set_asleep(bool asleep) { asleep_.store(asleep ? 1 : 0, std::memory_order_relaxed); }

    template <class Visitor>
    void drain(Visitor&& visit) {
        for (u64 summary = summary_.exchange(0); summary != 0; summary &= summary - 1) {
            const auto group = static_cast<u32>(std::countr_zero(summary));
            for (u32 word = 0; word < words; ++word) {
                if (bits_[group][word].load() == 0) continue;
                for (u64 bits = bits_[group][word].exchange(0); bits != 0; bits &= bits - 1) {
                    visit((word * groups + group) * 64 + static_cast<u32>(std::countr_zero(bits)));
                }
            }
        }
    }

private:
    static constexpr u32 groups = 64;
    static constexpr u32 words = divide_up(limits::qps, u64{64} * groups);

    std::atomic<u64> summary_;
    SharedWord asleep_;
    std::array<std::array<std::atomic<u64>, words>, groups> bits_;
};

}  // namespace pvroce::abi

// The QP state machine: which changes are allowed, and with which attributes.
#pragma once

#include "emu/rm/qp.hpp"

namespace pvroce::rm {

struct Device;

// Why a change is refused. It holds no text, because the check runs on the QP's core.
struct Refusal {
    enum class Reason : u8 { none, transition, missing, unexpected, value, empty_gid, mixed_families, draining };

    Reason reason = Reason::none;
    abi::QpState from = abi::QpState::reset;
    abi::QpState to = abi::QpState::reset;
    u32 mask = 0;
    u32 value = 0;
    u32 lowest = 0;
    u32 highest = 0;

    explicit operator bool() const { return reason != Reason::none; }
    [[nodiscard]] Failure failure() const;
};

// Fills `change` from the QP's attributes and those that `mask` names.
Refusal plan_change(const Device& device, abi::QpType type, const abi::QpAttributes& current, u32 mask,
                    const abi::QpAttributes& wanted, QpChange& change);

}  // namespace pvroce::rm

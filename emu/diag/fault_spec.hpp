// What a fault SPEC says, as in drop=1%,reorder=0.5%,seed=7.
#pragma once

#include "emu/base/error.hpp"
#include "emu/diag/injector.hpp"

namespace pvroce::diag {

struct FaultSpec {
    static Result<FaultSpec> parse(std::string_view text);

    [[nodiscard]] bool touches_packets() const {
        return drop + duplicate + reorder + corrupt + ecn + rate != 0 || delay.count() != 0 || qp_error || port_down;
    }

    std::string text;

    // Chances, from 0 to 1.
    double drop = 0;
    double duplicate = 0;
    double reorder = 0;
    double corrupt = 0;
    double ecn = 0;
    Duration delay{0};
    // Bytes a nanosecond, or 0.
    double rate = 0;
    u64 seed = 0;

    abi::WcStatus completion = PVRDMA_WC_SUCCESS;
    std::optional<Call> failing_call;
    bool qp_error = false;
    bool port_down = false;

    // What the fault is limited to. An opcode is given as a kind, a number, or as receives.
    std::string device;
    std::optional<Qpn> qp;
    std::optional<wire::Kind> kind;
    std::optional<u8> opcode;
    bool receives = false;
    u64 nth = 0;
    Duration after{0};
    std::optional<Duration> lasting;
};

}  // namespace pvroce::diag

// The state of the side of a QP that sends requests. The other files of this folder act on it.
#pragma once

#include "emu/roce/requester/congestion_window.hpp"
#include "emu/roce/requester/in_flight.hpp"
#include "emu/roce/requester/round_trip.hpp"

namespace pvroce::roce::requester {

// What the requester is doing about loss and silence. The default is that of a QP with nothing in flight.
struct Recovery {
    // When the ACK timeout fires, when a probe is due, and when the wait that an RNR NAK asked for ends.
    Time timeout_at = never;
    Time probe_at = never;
    Time rnr_until = never;
    // When the peer first said that it had no receive. It is Time::min() once the user has been told of that.
    Time rnr_since = never;
    u8 retries = 0;
    u8 rnr_retries = 0;
    // Of the two packets that make a probe.
    u8 probe_packets_due = 0;
    // These two hold until the next new ACK: only one packet may be out, and go-back-N has already been started.
    bool one_packet_only = false;
    bool went_back = false;
    // The ACK timeout has fired, and whether that costs a retry depends on what the peer's core reports.
    bool awaits_backlog_report = false;
};

struct State {
    // The packets that are on their way, as far as the window is concerned.
    [[nodiscard]] u32 unacknowledged() const { return static_cast<u32>(snd_nxt - snd_una); }
    [[nodiscard]] Time deadline() const {
        return recovery.rnr_until != never ? recovery.rnr_until : std::min(recovery.timeout_at, recovery.probe_at);
    }
    [[nodiscard]] bool psns_are_in_order() const {
        const auto distance = [this](Psn psn) { return (psn.value() - snd_una.value()) & mask_24_bits; };
        return distance(snd_nxt) <= distance(snd_max) && distance(snd_max) <= distance(unassigned);
    }

    // Null while no WQE is in flight.
    std::unique_ptr<InFlightTable> in_flight;
    // Send queue indices, with head <= sending <= fetched <= tail. The WQE at `sending` holds snd_nxt, and the one at
    // `fetched` is the first that is not in flight.
    u32 sending = 0;
    u32 fetched = 0;
    // PSNs, in this order: the oldest that is unacknowledged, the next to send, the first that has never been sent,
    // and the first that no WQE has. The first three have TCP's names.
    Psn snd_una;
    Psn snd_nxt;
    Psn snd_max;
    Psn unassigned;
    // WQEs in flight that await a response, and how many of them are READs that are asked for in pieces.
    u8 awaiting_response = 0;
    u8 long_reads = 0;
    // Whether the newest packet asked for an ACK. If it did not, one more may go, however full the window is.
    bool ack_requested = true;
    // Whether the peer has ever acknowledged anything.
    bool was_answered = false;
    // A question to the peer's core is unanswered. It outlasts the timeout that asked it.
    bool backlog_query_is_out = false;
    // Whether a FLUSH gets Soft-RoCE's ICRC. A peer drops the form that it does not use in silence, so the two are
    // tried in turn.
    bool uses_soft_roce_icrc = false;
    // The status that an injected fault has chosen for the next WQE to be fetched.
    abi::WcStatus injected_status = PVRDMA_WC_SUCCESS;
    Recovery recovery;
    // That of the port by which the peer is reached, if it has one.
    ReceiveBuffer* buffer = nullptr;
    CongestionWindow window;
    RoundTrip round_trip;
};

}  // namespace pvroce::roce::requester

// Every reason for which the daemon refuses, drops or fails something.
#pragma once

#include <array>
#include <cerrno>
#include <cstdint>
#include <string_view>

namespace pvroce {

// Each row has a name, the errno of a command that is refused for it, and the explanation of a data-path error. The
// error's four values fill {0} to {3}. {4} is value 1 spelt out as access flags, and {5} is value 3 as a QP state. A
// cause with no explanation here is explained where it is raised. A row's index is the public vendor_err, so new rows
// go last.
// clang-format off
#define PVROCE_CAUSES(X) \
    X(none, 0, "") \
    X(system_error, EIO, "") \
    X(bad_command, EINVAL, "") \
    X(bad_handle, EINVAL, "") \
    X(bad_argument, EINVAL, "") \
    X(bad_page_directory, EFAULT, "the page list at {0:#x} leads outside the guest's RAM") \
    X(limit_reached, ENOMEM, "") \
    X(object_in_use, EBUSY, "") \
    X(unsupported, EOPNOTSUPP, "") \
    X(bad_qp_transition, EINVAL, "") \
    X(bad_qp_attribute, EINVAL, "") \
    X(bad_gid, EINVAL, "GID index {0} is empty") \
    X(gid_taken, EADDRINUSE, "") \
    X(device_not_ready, ENODEV, "") \
    X(bad_register_access, EINVAL, "") \
    X(bad_doorbell, EINVAL, "a doorbell names handle {0}, which does not exist") \
    X(bad_vfio_message, EINVAL, "") \
    X(posted_writes, EINVAL, "") \
    X(unshared_ram, EFAULT, "") \
    X(ring_unmapped, EFAULT, "the RAM that holds its rings was unmapped") \
    X(event_overflow, ENOSPC, "") \
    X(bad_ring_index, EINVAL, "ring index {0} is impossible on a ring of {1} slots") \
    X(bad_sge_count, EINVAL, "a request has {0} SGEs, and the queue allows {1}") \
    X(bad_opcode, EINVAL, "this type of QP has no work request opcode {0}") \
    X(bad_length, EINVAL, "a request is {0} bytes long, and its limit is {1}") \
    X(request_changed, EINVAL, "the request with wr_id {0:#x} was rewritten before it completed") \
    X(cq_overrun, EOVERFLOW, "a CQ of {0} entries overran: poll it sooner, or make it larger") \
    X(bad_key, EINVAL, "key {0:#x} names no valid MR or window: it is wrong, or was deregistered") \
    X(wrong_pd, EINVAL, "key {0:#x} belongs to another PD than the QP, or is a window of another QP") \
    X(access_denied, EACCES, "the MR with key {0:#x} was registered without {4}") \
    X(out_of_bounds, EFAULT, "{1} bytes at {0:#x}") \
    X(memory_fault, EFAULT, "registered memory is no longer mapped") \
    X(bad_binding, EINVAL, "key {0:#x} cannot be bound or invalidated in this way") \
    X(malformed_frame, EBADMSG, "a frame was dropped: its headers or lengths are not RoCE v2") \
    X(bad_icrc, EBADMSG, "a packet was dropped: its ICRC is wrong") \
    X(bad_pkey, EBADMSG, "a packet with P_Key {0:#x} was dropped") \
    X(bad_qkey, EBADMSG, "a datagram with Q_Key {0:#x} was dropped: the QP's is {1:#x}") \
    X(unknown_qp, EBADMSG, "a packet for QP {0} was dropped: there is no such QP") \
    X(wrong_service, EBADMSG, "a packet with opcode {0:#x} was dropped: the peer's QP is of another type") \
    X(qp_not_ready, EBADMSG, "a packet was dropped: the QP is in the state {5}") \
    X(wrong_address, EBADMSG, "a packet was dropped: its addresses are not this QP's GIDs") \
    X(no_route, EHOSTUNREACH, "a packet was dropped: nothing leads to its destination") \
    X(no_receive, EAGAIN, "a message found no receive posted") \
    X(receive_too_short, EMSGSIZE, "a message of at least {0} bytes does not fit a receive of {1}") \
    X(out_of_sequence, EBADMSG, "a packet with PSN {0:#x} was dropped: the QP expects {3:#x}") \
    X(bad_opcode_sequence, EBADMSG, "a packet with opcode {0:#x} does not continue the message in progress") \
    X(bad_payload_length, EBADMSG, "a packet has {0} bytes of payload, which does not suit its message at path_mtu {1}: both QPs need the same") \
    X(operation_not_enabled, EACCES, "it needs {4} in qp_access_flags") \
    X(misaligned_atomic, EINVAL, "an atomic operation at {0:#x} is not aligned to 8 bytes") \
    X(too_many_reads, EBADMSG, "the peer has more than max_dest_rd_atomic ({0}) READs and atomics outstanding") \
    X(bad_response, EBADMSG, "a response with opcode {0:#x} and {1} bytes does not match its request") \
    X(retry_exceeded, ETIMEDOUT, "QP {0} did not acknowledge PSN {1:#x} after {2} retries") \
    X(rnr_retry_exceeded, ETIMEDOUT, "QP {0} had no receive posted after {1} retries") \
    X(remote_invalid_request, EINVAL, "QP {0} refused the request as invalid") \
    X(remote_access_error, EACCES, "QP {0} refused access to {1} bytes at {2:#x} with rkey {3:#x}") \
    X(remote_operation_error, EIO, "QP {0} could not carry out the request") \
    X(bad_mad, EBADMSG, "a MAD was dropped: it is no CM message of its sender") \
    X(companion_roce, EPERM, "") \
    X(companion_overflow, ENOBUFS, "") \
    X(foreign_frame, EBADMSG, "") \
    X(frame_too_long, EMSGSIZE, "a frame of {0} bytes was dropped: the uplink's MTU is {1}") \
    X(uplink_overflow, ENOBUFS, "") \
    X(link_down, ENETDOWN, "") \
    X(neighbour_pending, EINPROGRESS, "") \
    X(card_error, EIO, "the card failed a request with status {0} and vendor error {1:#x}") \
    X(card_gone, ENODEV, "") \
    X(locked_memory, ENOMEM, "") \
    X(gid_not_on_card, EADDRNOTAVAIL, "") \
    X(lost_datagram, EAGAIN, "a message was dropped: no receive was posted") \
    X(long_rnr_wait, EAGAIN, "QP {0} has had no receive posted for {1} s, and with rnr_retry 7 a SEND waits for ever") \
    X(refused_verb, EINVAL, "") \
    X(bad_usage, EINVAL, "") \
    X(injected, ENOMEM, "it failed on purpose, as --fault or `pvroce fault` asked") \
    X(core_overflow, ENOBUFS, "") \
    X(bad_flush, EINVAL, "there is no FLUSH with placement type {0} and selectivity level {1}") \
    X(unheard_peer, EPERM, "") \
    X(peer_unreachable, EHOSTUNREACH, "")
// clang-format on

enum class Cause : std::uint8_t {
#define PVROCE_CAUSE_NAME(name, code, explanation) name,
    PVROCE_CAUSES(PVROCE_CAUSE_NAME)
#undef PVROCE_CAUSE_NAME
};

struct CauseInfo {
    std::string_view name;
    int code;
    std::string_view explanation;
};

inline constexpr std::array causes{
#define PVROCE_CAUSE_INFO(name, code, explanation) CauseInfo{#name, code, explanation},
    PVROCE_CAUSES(PVROCE_CAUSE_INFO)
#undef PVROCE_CAUSE_INFO
};

constexpr const CauseInfo& info(Cause cause) { return causes[static_cast<std::size_t>(cause)]; }

// These are normal when packets are lost, or as connections come and go. So they are counted, but explained one by one
// only in a trace.
constexpr bool is_routine(Cause cause) {
    using enum Cause;
    return cause == malformed_frame || cause == bad_icrc || cause == unknown_qp || cause == qp_not_ready ||
           cause == no_route || cause == no_receive || cause == out_of_sequence || cause == bad_mad;
}

}  // namespace pvroce

// The device's counters, under the names that Linux gives those of other devices.
#pragma once

#include <vector>

#include "emu/diag/counters.hpp"

namespace pvroce::host {

using NamedCounts = std::vector<std::pair<const char*, u64>>;

// InfiniBand's port counters, for sysfs's `counters`. Data is counted in words of four bytes.
inline NamedCounts standard_counters(const diag::Counters& all) {
    using diag::Traffic;
    return {{"port_xmit_data", all.total(&Traffic::tx_bytes) / 4},
            {"port_rcv_data", all.total(&Traffic::rx_bytes) / 4},
            {"port_xmit_packets", all.total(&Traffic::tx_packets)},
            {"port_rcv_packets", all.total(&Traffic::rx_packets)},
            {"port_rcv_errors", all.errors(Cause::bad_icrc) + all.errors(Cause::malformed_frame)},
            {"port_rcv_constraint_errors", all.errors(Cause::bad_pkey)},
            {"port_xmit_discards", all.errors(Cause::no_route) + all.errors(Cause::frame_too_long)}};
}

// For `hw_counters` and `rdma statistic`. The names are Soft-RoCE's, but for the last two, which are ConnectX's.
inline NamedCounts hardware_counters(const diag::Counters& all) {
    using diag::Traffic;
    return {{"sent_pkts", all.total(&Traffic::tx_packets)},
            {"rcvd_pkts", all.total(&Traffic::rx_packets)},
            {"duplicate_request", all.total(&Traffic::duplicates)},
            {"out_of_seq_request", all.errors(Cause::out_of_sequence)},
            {"send_rnr_err", all.errors(Cause::no_receive)},
            {"retry_exceeded_err", all.errors(Cause::retry_exceeded)},
            {"retry_rnr_exceeded_err", all.errors(Cause::rnr_retry_exceeded)},
            {"completer_retry_err", all.total(&Traffic::retransmissions)},
            {"np_cnp_sent", all.total(&Traffic::cnps_sent)},
            {"rp_cnp_handled", all.total(&Traffic::cnps_received)}};
}

}  // namespace pvroce::host

// Work-arounds for bugs in DPDK's drivers that reach beyond the port, into the whole process. Limits that a driver only
// misreports are in port_traits.hpp.
#pragma once

#include <functional>

namespace pvroce::pmd::quirks {

// The bug: net_memif unmaps its rings while they are in use. When its peer leaves, memif_disconnect() runs on DPDK's
// interrupt thread, marks the link down and frees the shared regions at once. A poll core that is already inside
// rte_eth_rx_burst() or rte_eth_tx_burst() then touches unmapped memory.
//
// The work-around: the daemon interposes munmap(). On the interrupt thread, and no other, it first calls `wait`, which
// must return only when every poll core has left the driver. An empty function ends this.
void wait_before_driver_unmaps(std::function<void()> wait);

// The bug: closing a port does not wait for the driver's handlers. If the peer of a net_vhost port leaves as the port
// closes, a handler can run on DPDK's interrupt thread, and use what rte_eth_dev_close() has freed.
//
// The work-around: this gives the interrupt thread an alarm that never returns, so no handler runs again. Call it only
// as the process ends.
void park_interrupt_thread();

}  // namespace pvroce::pmd::quirks

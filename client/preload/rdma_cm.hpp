// /dev/infiniband/rdma_cm, for the stock librdmacm. The descriptor is a pipe that is readable while an event waits.
#pragma once

#include <sys/types.h>

#include <cstddef>

namespace pvroce::client::rdma_cm {

inline constexpr const char* device_path = "/dev/infiniband/rdma_cm";

// Takes no lock, so it is safe in a signal handler. It makes a system call only for a number that a channel has had.
bool may_own(int fd);

// These behave as the system calls do.
int open_channel(int flags);
// For a descriptor that may_own() has accepted. Returns false if it has been closed since.
bool write_command(int fd, const void* data, std::size_t size, ssize_t& result);
// Ends the channels with these numbers, which a call is about to close. It takes a lock only if there is one.
void forget(unsigned first, unsigned last);

}  // namespace pvroce::client::rdma_cm

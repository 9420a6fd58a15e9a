// /dev/infiniband/rdma_cm, for the stock librdmacm. The descriptor is a pipe that is readable while an event waits.
#pragma once

#include <sys/types.h>

#include <cstddef>

namespace pvroce::client::rdma_cm {

inline constexpr const char* device_path = "/dev/infiniband/rdma_cm";

// Takes no lock, so it is safe in a signal handler.
bool may_own(int fd);

// These behave as the system calls do.
int open_channel(int flags);
// Returns false if the descriptor is not a channel after all.
bool write_command(int fd, const void* data, std::size_t size, ssize_t& result);
void forget(int fd);

}  // namespace pvroce::client::rdma_cm

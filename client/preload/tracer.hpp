// Under Yama, only a process that the program names may use process_vm_readv() on it, and it can name only one.
#pragma once

#include <sys/types.h>

namespace pvroce::client {

// Names the daemon, unless the program has made a choice of its own.
void offer_tracing(pid_t daemon);

}  // namespace pvroce::client

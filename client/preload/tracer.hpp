// Under Yama, only a process that the program names may use process_vm_readv() on it, and it can name only one.
#pragma once

#include <sys/types.h>

namespace pvroce::client {

// Names the daemon, unless the program has made a choice of its own.
void offer_tracing(pid_t daemon);
// Lets in any process of the same user, on the same condition. The peers on the library path and the daemon have no
// nearer ancestor in common than init, and Yama admits only the process that is named and its descendants.
void admit_peers();

}  // namespace pvroce::client

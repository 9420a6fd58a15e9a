// Under Yama, only a process that the program names may use process_vm_readv() on it, and it can name only one.
#pragma once

#include <sys/types.h>

namespace pvroce::client {

// Names the daemon, unless the program has made a choice of its own.
void offer_tracing(pid_t daemon);
// If the daemon had to be named, this lets in any process of the same user instead. Yama admits only the process that
// is named and its descendants, and the peers on the library path have no nearer ancestor in common than init.
void admit_peers();

}  // namespace pvroce::client

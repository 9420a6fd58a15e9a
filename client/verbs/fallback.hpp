// What happens to a verb that this library does not export, because it is newer than the library.
#pragma once

#include <infiniband/verbs.h>

namespace pvroce::client {

// Such a verb runs in libibverbs, which calls through the table of operations behind the context's private pointer.
// This gives libibverbs' own default table, in which every operation fails with EOPNOTSUPP, or null if there is none.
verbs_ex_private* default_operations();

}  // namespace pvroce::client

// What the kernel's own RDMA modules have, which the files that we show must agree with.
#pragma once

#include <sys/types.h>

namespace pvroce::client::kernel {

// The device number that librdmacm expects of /dev/infiniband/rdma_cm, or 0 if it accepts any.
dev_t rdma_cm_number();

// Gives `folder` a symbolic link to each entry of `real_folder`, and removes those whose entries have gone. Returns
// false if the folder cannot list them all.
bool link_entries(const char* real_folder, const char* folder);

}  // namespace pvroce::client::kernel

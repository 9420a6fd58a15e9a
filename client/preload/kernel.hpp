// What the kernel's own RDMA modules have, which the files that we show must agree with.
#pragma once

#include <sys/types.h>

namespace pvroce::client::kernel {

inline constexpr const char* class_path = "/sys/class/infiniband";

// The device number that librdmacm expects of /dev/infiniband/rdma_cm, or 0 if it accepts any.
dev_t rdma_cm_number();

// Makes the symbolic links in `folder` one for each real device. Returns false if the folder cannot list them all.
bool link_devices_into(const char* folder);

}  // namespace pvroce::client::kernel

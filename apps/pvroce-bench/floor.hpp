// The least that a message's trip can cost: memcpy and the CRC, with no protocol work.
#pragma once

#include "emu/base/bytes.hpp"

namespace pvroce::apps {

// Messages a second, going round `from` and `to`. Each packet is copied and summed on the way out, and summed and
// copied on the way in. The faster of ISA-L and our own CRC counts, and ours sums as it copies on the way out.
double measure_floor(ConstBytes from, Bytes to, u32 message_size, u32 mtu, Duration duration);

// The same with process_vm_readv() and process_vm_writev() in place of memcpy(), one call of each for a message.
double measure_copy_floor(ConstBytes from, Bytes to, u32 message_size, u32 mtu, Duration duration);

// One memcpy() for each message, which is all that the direct path has to do.
double measure_memcpy(ConstBytes from, Bytes to, u32 message_size, Duration duration);

}  // namespace pvroce::apps

// A measure of work that, unlike time, does not depend on the machine's load.
#pragma once

#include <fstream>
#include <string>

#include "emu/base/types.hpp"

namespace pvroce::test {

// The calling thread's so far, a few for this call included.
inline u64 reads_and_writes() {
    std::ifstream file{"/proc/thread-self/io"};
    u64 calls = 0;
    u64 value = 0;
    for (std::string name; file >> name >> value;) calls += name == "syscr:" || name == "syscw:" ? value : 0;
    if (calls == 0) throw std::runtime_error{"the kernel does not count system calls in /proc/thread-self/io"};
    return calls;
}

}  // namespace pvroce::test

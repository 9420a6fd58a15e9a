// One request from a host program, and its answer.
#pragma once

#include <fcntl.h>

#include <vector>

#include "emu/abi/host/protocol.hpp"
#include "emu/base/fd.hpp"

namespace pvroce::host {

struct Exchange {
    abi::Request request{};
    std::vector<u8> tail;
    std::vector<Fd> fds;

    abi::Response response{};
    std::vector<u8> reply_tail;
    std::vector<Fd> reply_fds;

    void append(ConstBytes bytes) { reply_tail.insert(reply_tail.end(), bytes.begin(), bytes.end()); }

    Result<> append_copy_of(const Fd& fd) {
        PVROCE_LET(copy, Fd::adopt(fcntl(fd.get(), F_DUPFD_CLOEXEC, 0), "dup"));
        reply_fds.push_back(std::move(copy));
        return {};
    }
};

}  // namespace pvroce::host

// Writes lines to a pipe, a socket or a terminal, and never waits for their reader. Any thread may use it.
#pragma once

#include <memory>
#include <string_view>

#include "emu/base/types.hpp"

namespace pvroce::daemon {

class LineWriter {
public:
    // Up to `backlog_limit` bytes wait for a reader that is behind. Lines beyond that are lost, and a line in their
    // place says how many. The descriptor's flags, which other processes may share, are left alone.
    LineWriter(int fd, std::size_t backlog_limit);
    LineWriter(const LineWriter&) = delete;
    LineWriter& operator=(const LineWriter&) = delete;
    // What is still waiting goes on being written, for as long as the process lives.
    ~LineWriter();

    void write(std::string_view lines);
    // Waits until all is written, or until the reader has taken nothing for `timeout`. Returns whether all is written.
    bool flush(Duration timeout);

private:
    class Backlog;

    // Shared with a thread that may never return from its write().
    std::shared_ptr<Backlog> backlog_;
};

// From now on nothing that is written to `stderr` waits for a reader: not the log, and not DPDK's or libibverbs'
// messages. It must come before the first line of the log, and before any thread is started.
void never_wait_for_stderr();

}  // namespace pvroce::daemon

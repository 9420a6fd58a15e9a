// A client that a core has set aside, because a copy to or from its memory waits for a page. That can last for ever,
// as when the page is served by a userfaultfd or a network file system. Until the copy is over, the client's QPs on
// this core neither send nor receive nor complete anything, and their frames are kept.
#pragma once

#include <deque>

#include "emu/roce/queue_pair.hpp"

namespace pvroce::roce {

struct BlockedClient {
    struct Frame {
        QueuePair* qp;
        std::vector<u8> bytes;
    };

    // An RC QP has at most a window of frames on their way, so this is for many QPs, or for UC and UD.
    static constexpr std::size_t most_frames = 4096;

    u32 core = 0;
    // Null once it is over. The client stays set aside until the frames have been received.
    std::unique_ptr<BlockedCopy> copy;
    // The executor that the copy belongs to. Its pending packets are the first of `frames`.
    std::unique_ptr<queue::Executor> executor;
    // If this has a QP, the executor's pending requests are that transfer's instead.
    BlockedTransfer transfer;
    // Frames that were taken from `frames`, and that the copy may be using.
    std::deque<Frame> in_use;
    std::deque<Frame> frames;
    // The QPs that have been scheduled, or whose timers have fired.
    FairQueue waiting;
};

}  // namespace pvroce::roce

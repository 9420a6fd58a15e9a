// A QP as the code that executes and completes its requests sees it.
#pragma once

#include "emu/queue/cq.hpp"
#include "emu/queue/region.hpp"
#include "emu/queue/work_queue.hpp"

namespace pvroce::queue {

struct Srq {
    u32 handle = 0;
    WorkQueue queue;
    // When fewer receives than this are left, an event is raised. It is 0 while the SRQ is not armed.
    std::atomic<u32> limit{0};
};

// Whoever keeps the QP's state and its counters.
class QpOwner {
public:
    virtual ~QpOwner() = default;

    virtual void on_completion(bool is_error) = 0;
    // A completion was lost, because its CQ has overrun or has an impossible index.
    virtual void on_cq_failure(const QpError& error, bool is_first) = 0;
    // Whether an injected fault may fail receives at present, and the status that it gives the next one.
    [[nodiscard]] virtual bool may_inject_errors() const = 0;
    virtual abi::WcStatus injected_receive_status() = 0;
};

struct QpQueues {
    QpOwner& owner;
    u32 handle;
    Qpn number;
    abi::QpType type;
    const Pd* pd;
    WorkQueue& sq;
    Cq& send_cq;
    // With an SRQ, these two are the SRQ's.
    WorkQueue& rq;
    const Pd* rq_pd;
    Srq* srq;
    Cq& recv_cq;
};

}  // namespace pvroce::queue

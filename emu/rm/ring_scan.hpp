// With mapped doorbells, a guest program's doorbell is a write to plain memory, which the device does not notice. So
// the core scans those programs' rings for posts, and their CQs for unread entries.
#pragma once

#include "emu/rm/qp.hpp"

namespace pvroce::rm {

// One context's QPs on one core. Only that core touches it.
class RingScan {
public:
    static bool covers(const Qp& qp) { return qp.send_cq->moderation || qp.recv_cq->moderation; }
    // Both ignore a QP that needs no scanning.
    void add(Qp& qp);
    void remove(Qp& qp);

    [[nodiscard]] bool empty() const { return qps_.empty(); }
    // Looks at some of the QPs and their CQs, and returns whether others are still to come in this pass.
    bool step(Time now);

private:
    std::vector<Qp*> qps_;
    std::size_t next_ = 0;
};

}  // namespace pvroce::rm

// Stands in for the doorbells of a guest's programs, when those are plain memory and tell the device nothing.
#pragma once

#include "emu/rm/qp.hpp"

namespace pvroce::rm {

// One client's QPs on one core. Only that core touches it.
class RingScan {
public:
    static bool covers(const Qp& qp) { return qp.send_cq->moderation || qp.recv_cq->moderation; }
    // Both pass over a QP that it does not cover.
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

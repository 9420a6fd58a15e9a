#include "emu/rm/qp.hpp"

#include "emu/rm/context.hpp"

namespace pvroce::rm {

Qp::Qp(QpSetup setup, Qpn qpn)
    : QpSetup{std::move(setup)},
      number{qpn},
      queues{.owner = *this,
             .handle = handle,
             .number = qpn,
             .type = type,
             .pd = pd,
             .sq = sq,
             .send_cq = *send_cq,
             .rq = srq != nullptr ? srq->queue : rq,
             .rq_pd = srq != nullptr ? srq->pd : pd,
             .srq = srq,
             .recv_cq = *recv_cq},
      observer{client->observe(qpn)} {
    show_core(group->core);
}

void Qp::move_to(u32 owner) {
    on_move(owner);
    show_core(owner);
}

void Qp::show_core(u32 owner) {
    observer.move_to(owner);
    store_status((status_ & ~abi::qp_status::core_mask) | abi::qp_status::exists | owner);
    core.store(owner, std::memory_order_release);
}

void Qp::fail(const QpError& error) {
    report(error);
    enter_error(abi::Event::qp_fatal);
}

void Qp::enter_error(std::optional<abi::Event> event) {
    if (std::exchange(attributes.state, abi::QpState::error) == abi::QpState::error) return;
    // A receive that is posted from now on has to be flushed, so the core must hear of it.
    set_status(abi::qp_status::rq_needs_doorbell, true);
    on_stop();
    if (event) raise(*event);
}

void Qp::stop_sending() {
    if (type == abi::QpType::rc) return enter_error(std::nullopt);
    attributes.state = abi::QpState::sqe;
    on_stop();
}

void Qp::raise(abi::Event event) const { client->events().raise(event, handle); }

void Qp::on_cq_failure(const QpError& error, bool is_first) {
    if (is_first) report(error);
    enter_error(abi::Event::qp_fatal);
}

}  // namespace pvroce::rm

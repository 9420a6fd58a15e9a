#include "tests/sim/library.hpp"

#include "emu/direct/pair.hpp"

namespace pvroce::sim {

client::direct::CompletionQueue& Library::queue_of(harness::DriverCq& cq) {
    client::direct::CompletionQueue& queue = cqs_[cq.handle];
    if (queue.arm == nullptr) {
        queue.ring = cq.ring;
        queue.arm = &abi::word_at(program_.at(cq.pages), abi::host_arm_offset);
        queue.has_channel = luck_() % 3 == 0;
    }
    return queue;
}

client::WorkRing& Library::receives_of(harness::DriverQp& qp, harness::DriverSrq* srq) {
    client::WorkRing& ring = srq != nullptr ? srqs_[srq->handle] : qps_[qp.handle].rq;
    if (ring.depth() == 0) ring.lay(srq != nullptr ? srq->ring : qp.rq, test::Program::max_sges);
    return ring;
}

void Library::pair(harness::DriverQp& qp, Qpn peer, harness::DriverCq& send_cq, harness::DriverCq& recv_cq,
                   harness::DriverSrq* srq) {
    Queues& queues = qps_[qp.handle];
    const auto grant = queues.paired ? Failure{Error{}} : program_.client.qps.pair(qp.handle);
    if (!grant) return;
    queues.sq.lay(qp.sq, test::Program::max_sges);
    const client::direct::QpView view{.handle = qp.handle,
                                      .peer_number = raw(peer),
                                      .type = qp.type,
                                      .signal_all = false,
                                      .pd = program_.pd(),
                                      .rq_pd = program_.pd(),
                                      .has_srq = srq != nullptr,
                                      .header = reinterpret_cast<u8*>(&qp.sq.producer()),
                                      .sq = queues.sq,
                                      .rq = receives_of(qp, srq),
                                      .send_cq = queue_of(send_cq),
                                      .recv_cq = queue_of(recv_cq)};
    const std::array files{grant->pair->file.get(), program_.client.context().exports()->file.get(),
                           grant->peers_exports->file.get()};
    queues.paired = client::direct::PairedQp::create(*this, view, grant->terms, files, tables_);
    view.recv_cq.list(queues.paired->receiver);
}

void Library::post(harness::DriverQp& qp, abi::SendWqe wqe, std::span<const abi::Sge> sges,
                   std::optional<ConstBytes> inline_data) {
    if (inline_data) {
        wqe.send_flags |= abi::send_flag::inline_data;
        wqe.total_len = static_cast<u32>(inline_data->size());
        std::ranges::copy(*inline_data, qp.sq.slot(qp.sq.tail) + sizeof wqe);
    }
    harness::enqueue(qp.sq, wqe, inline_data ? std::span<const abi::Sge>{} : sges);
    if (Queues& queues = qps_[qp.handle]; queues.paired) {
        const std::lock_guard lock{queues.sq.lock};
        queues.sq.tail = qp.sq.tail;
        if (queues.paired->sender.post()) return;
    }
    qp.sq.publish_tail();
    program_.ring(qp, abi::qp_status::send_needs_doorbell);
}

void Library::post_receive(harness::DriverQp& qp, harness::DriverSrq* srq, u64 id, std::span<const abi::Sge> sges) {
    client::WorkRing& ring = receives_of(qp, srq);
    harness::enqueue(ring, abi::RecvWqe{id}, sges);
    ring.publish_tail();
    if (srq == nullptr) program_.ring(qp, abi::qp_status::recv_needs_doorbell);
}

std::optional<abi::Cqe> Library::poll(harness::DriverCq& cq) {
    client::direct::CompletionQueue& queue = queue_of(cq);
    const std::lock_guard lock{queue.lock};
    std::optional<abi::Cqe> taken;
    // Now and then it polls for long enough to lose patience with a receiver.
    for (u64 polls = while_stopped && luck_() % 16 == 0 ? 200 : 1; polls != 0 && !taken; --polls) {
        queue.poll(1, [&](const abi::Cqe& entry, bool is_daemons) {
            taken = entry;
            completions += is_daemons ? 0 : 1;
        });
    }
    return taken;
}

void Library::arm(harness::DriverCq& cq, bool solicited_only) {
    client::direct::CompletionQueue& queue = queue_of(cq);
    const std::lock_guard lock{queue.lock};
    queue.request_notification(solicited_only);
}

void Library::ring_doorbell(u32 qp_handle) {
    program_.client.context().ring(program_.client.qps.find(qp_handle)->core, qp_handle);
}

bool Library::can_touch(const abi::direct::Memory& /*memory*/, u64 address, u64 length, bool /*writes*/) {
    maybe_stop();
    return std::ranges::none_of(std::array{0U, 1U}, [&](u32 which) {
        const auto hole = reinterpret_cast<u64>(program_.memory.hole(which));
        return address < hole + test::ProgramMemory::edge_bytes && hole < address + length;
    });
}

// Both programs are in this process.
std::shared_ptr<u8> Library::map_shared_part(pid_t /*peer*/, const abi::direct::Memory& memory) {
    return {std::bit_cast<u8*>(memory.shared_address), [](u8*) {}};
}

ssize_t Library::transfer(pid_t peer, bool writes, std::span<const iovec> local, std::span<const iovec> remote) {
    maybe_stop();
    return Host::transfer(peer, writes, local, remote);
}

void Library::maybe_stop() {
    if (at_next_stop) {
        ++stops;
        std::exchange(at_next_stop, {})();
    } else if (while_stopped && luck_() % 12 == 0) {
        ++stops;
        while_stopped();
        cores_.pass(luck_() % 2 == 0 ? std::chrono::microseconds{luck_() % 100}
                                     : std::chrono::milliseconds{luck_() % 12});
    }
}

}  // namespace pvroce::sim

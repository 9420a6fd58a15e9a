#include "tests/sim/stream.hpp"

namespace pvroce::sim {
namespace {

[[noreturn]] void unexpected(const char* what, const abi::Cqe& entry) {
    throw std::runtime_error{
        fmt::format("{} failed with status {}: {}", what, entry.status, causes.at(entry.vendor_err).name)};
}

harness::DriverSrq* srq_for(Node& node, abi::QpType type) {
    if (node.mode.is_comparable) return &node.own_srqs.emplace_back(node.program.make_srq(End::depth));
    std::optional<harness::DriverSrq>& srq = node.srqs[type == abi::QpType::rc ? 0 : 1];
    if (!srq) srq = node.program.make_srq(4 * End::depth);
    return &*srq;
}

}  // namespace

End::End(Node& owner, abi::QpType type, bool uses_srq)
    : node{owner},
      srq{uses_srq ? srq_for(owner, type) : nullptr},
      send_cq{node.program.make_cq(End::depth)},
      recv_cq{node.program.make_cq(4 * End::depth)},
      qp{node.program.make_qp(type, send_cq, recv_cq, depth, srq)} {}

void Stream::post(const RequestPointer& request) {
    require(from.qp.sq.has_room(), "the simulator's send queue is full");
    request->wqe.wr_id = next_id_++;
    if (request->has_immediate()) request->wqe.ex.imm_data = static_cast<u32>(request->wqe.wr_id);
    if (conditions.type == abi::QpType::ud) {
        auto& datagram = request->wqe.wr.ud = {raw(to.qp.number), 0, {.gid_index = conditions.gid_index}};
        store(datagram.av.dgid, to.node.program.address(conditions.gid_index));
        store(datagram.av.dmac, to.node.program.device.mac);
    }
    sends_.push_back(request);
    if (request->takes_receive()) {
        messages_.push_back(request);
        lacking_receives_.push_back(request);
        // Whether a refused WRITE fails a receive depends on whether one has been posted by then.
        if (!is_reliable() || (to.node.mode.is_comparable && !request->allows(PVRDMA_WC_SUCCESS))) post_receives();
    }
    from.node.library.post(from.qp, request->wqe, request->local,
                           request->is_inline ? std::optional<ConstBytes>{request->payload} : std::nullopt);
}

void Stream::post_receives() {
    for (const RequestPointer& request : std::exchange(lacking_receives_, {})) {
        const u64 size = has_anonymous_receives() ? abi::grh_size + longest_anonymous
                         : request->is_write()    ? 0
                                                  : request->payload.size();
        const u64 id = to.node.receives.size();
        const Sges& sges = *to.node.receives.emplace_back(
            request->bad_receive ? *request->bad_receive : to.node.allocate_sges(static_cast<u32>(size)));
        to.node.library.post_receive(to.qp, to.srq, id, sges);
        if (to.srq == nullptr) receives_.push_back(id);
    }
}

void Stream::check_completions(Duration time) {
    const auto take = [&](Node& node, harness::DriverCq& cq, Digest& digest) {
        const auto entry = node.library.poll(cq);
        if (!entry) return entry;
        for (const u64 value : std::bit_cast<std::array<u64, 8>>(*entry)) digest.mix(value);
        record_.history.mix(digest.value);
        record_.history.mix(time.count());
        ++record_.counts["completions"];
        if (entry->status != PVRDMA_WC_SUCCESS && entry->status != PVRDMA_WC_WR_FLUSH_ERR) ++record_.counts["errors"];
        return entry;
    };
    const auto take_receives = [&] {
        while (const auto entry = take(to.node, to.recv_cq, receive_completions_)) check_receive(*entry);
    };
    record_.history.mix(to.node.program.notifications);
    if (to.node.mode.path == Path::wire) to.node.library.arm(to.recv_cq, true);
    // What follows a send's completion can give the cores a turn.
    for (;;) {
        take_receives();
        const u64 stops = from.node.library.stops;
        const auto entry = take(from.node, from.send_cq, send_completions_);
        if (!entry) return;
        // While that poll was stopped, the daemon may have delivered the message.
        if (from.node.library.stops != stops) take_receives();
        check_send(*entry);
    }
}

bool Stream::matches(const Request& request, const abi::Cqe& entry, const Sges& receive) const {
    const u32 offset = conditions.type == abi::QpType::ud ? abi::grh_size : 0;
    const u32 flags = request.has_immediate()                       ? PVRDMA_WC_WITH_IMM
                      : request.opcode() == PVRDMA_WR_SEND_WITH_INV ? PVRDMA_WC_WITH_INVALIDATE
                                                                    : 0;
    return entry.opcode == (request.is_write() ? PVRDMA_WC_RECV_RDMA_WITH_IMM : PVRDMA_WC_RECV) &&
           entry.byte_len == offset + request.payload.size() && (entry.wc_flags & ~PVRDMA_WC_GRH) == flags &&
           (flags == 0 || entry.imm_data == request.wqe.ex.imm_data) && entry.src_qp == raw(from.qp.number) &&
           // A message that may be any of those sent is told by its bytes.
           (delivers_all() || request.is_write() || gather(receive, offset, request.payload.size()) == request.payload);
}

void Stream::check_receive(const abi::Cqe& entry) {
    require(entry.wr_id < to.node.receives.size() && to.node.receives[entry.wr_id], "a doubled receive");
    if (to.srq == nullptr) {
        require(!receives_.empty() && receives_.front() == entry.wr_id, "a doubled or misordered receive");
        receives_.pop_front();
    }
    if (entry.status != PVRDMA_WC_SUCCESS) {
        const auto foretold = [&entry](const RequestPointer& request) {
            return request->receive_status == entry.status;
        };
        const bool is_first = !std::exchange(has_failed_receive_, true);
        const bool is_due = entry.status == PVRDMA_WC_WR_FLUSH_ERR
                                ? conditions.doomed != nullptr || conditions.has_ended
                            : is_reliable() ? is_first && !messages_.empty() && foretold(messages_.front())
                                            : is_first && std::ranges::any_of(messages_, foretold);
        if (!is_due) unexpected("a receive", entry);
        if (entry.status != PVRDMA_WC_WR_FLUSH_ERR) messages_.front()->was_received = true;
        return;
    }
    require(!has_failed_receive_, "a receive succeeded after one had failed");
    const Sges receive = *std::exchange(to.node.receives[entry.wr_id], std::nullopt);
    const auto found =
        std::ranges::find_if(messages_, [&](const auto& each) { return matches(*each, entry, receive); });
    require(found != messages_.end() && (!delivers_all() || found == messages_.begin()),
            "a receive of the wrong message");
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): it outlives its place in the list.
    const RequestPointer request = *found;
    require(!is_reliable() || request->allows(PVRDMA_WC_SUCCESS), "a receive of a message that had to fail");
    if (delivers_all()) messages_.pop_front();
    request->was_received = true;
    // A datagram's GRH, or part of a UC message that was given up.
    if (!is_reliable()) to.node.expect_anything(receive);
    const u32 offset = conditions.type == abi::QpType::ud ? abi::grh_size : 0;
    request->is_write() ? to.node.expect(request->destination, 0, request->payload)
                        : to.node.expect(receive, offset, request->payload);
}

void Stream::check_send(const abi::Cqe& entry) {
    for (;;) {
        require(!sends_.empty(), "a doubled completion");
        const RequestPointer request = sends_.front();
        sends_.pop_front();
        const bool is_its_own = request->wqe.wr_id == entry.wr_id;
        require(is_its_own || (!request->is_signaled() && !has_failed_), "a lost or misordered completion");
        if (!is_its_own || entry.status == PVRDMA_WC_SUCCESS) {
            require(!has_failed_ && request->allows(PVRDMA_WC_SUCCESS), "a request that had to fail succeeded");
            require(!is_its_own || request->is_signaled(), "a completion of an unsignaled request");
            check_success(request);
        } else {
            if (!may_fail(*request, entry.status)) unexpected("a request", entry);
            require(!is_reliable() || !request->bad_receive || entry.status == PVRDMA_WC_RETRY_EXC_ERR ||
                        entry.status == PVRDMA_WC_WR_FLUSH_ERR || request->was_received,
                    "a receive that refused its message did not fail");
            has_failed_ = true;
            uncertain_.push_back(request);
        }
        if (is_its_own) return;
    }
}

bool Stream::may_fail(const Request& request, u32 status) const {
    const bool is_flush = status == PVRDMA_WC_WR_FLUSH_ERR;
    const bool timed_out = status == PVRDMA_WC_RETRY_EXC_ERR;
    if (has_failed_ || conditions.has_ended) return is_flush;
    if (conditions.doomed != this) return conditions.doomed != nullptr && (is_flush || timed_out);
    // A responder that has failed does not repeat a lost answer.
    return request.allows(status) || (timed_out && conditions.is_lossy);
}

void Stream::check_success(const RequestPointer& request) {
    if (!is_reliable()) {
        uncertain_.push_back(request);
    } else {
        require(!request->takes_receive() || request->was_received, "a send completed before its receive");
        destination_of(*request).expect(request->destination, 0, request->payload);
    }
    if (request->then) std::exchange(request->then, {})();
}

void Stream::check_the_rest() {
    require(sends_.empty() && receives_.empty(), "a lost completion");
    record_.outcome.mix(send_completions_.value);
    record_.outcome.mix(receive_completions_.value);
    require(is_reliable() || !delivers_all() || messages_.empty(), "a message was lost on a lossless path");
    for (const RequestPointer& request : uncertain_) {
        Node& node = destination_of(*request);
        if (!is_reliable() && delivers_all()) {
            node.expect(request->destination, 0, request->payload);
        } else if (!request->may_not_land) {
            node.expect_some(request->destination, request->payload);
        }
    }
}

}  // namespace pvroce::sim

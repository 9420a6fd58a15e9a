// From a guest's send requests to the card's.
#include "emu/offload/card_qp.hpp"
#include "emu/offload/poller.hpp"

namespace pvroce::offload {
namespace {

void describe(const queue::SendRequest& request, ibv_send_wr& to) {
    const abi::SendWqe& wqe = request.wqe;
    to.opcode = static_cast<ibv_wr_opcode>(request.opcode().verbs.wr);
    static_assert(abi::send_flag::fence == IBV_SEND_FENCE && abi::send_flag::solicited == IBV_SEND_SOLICITED);
    to.send_flags |= wqe.send_flags & (IBV_SEND_FENCE | IBV_SEND_SOLICITED);
    to.imm_data = wqe.ex.imm_data;
    if (request.opcode().is_atomic()) {
        const auto& atomic = wqe.wr.atomic;
        to.wr.atomic = {atomic.remote_addr, atomic.compare_add, atomic.swap, atomic.rkey};
    } else {
        to.wr.rdma = {wqe.wr.rdma.remote_addr, wqe.wr.rdma.rkey};
    }
}

}  // namespace

class CardQp::SendBatch {
public:
    static constexpr u32 capacity = 32;

    // It starts as an empty SEND.
    ibv_send_wr& add(u64 id, bool signaled) {
        if (count_ != 0) requests_[count_ - 1].next = &requests_[count_];
        requests_[count_] = {id, nullptr, sges_[count_].data(), 0, IBV_WR_SEND, signaled ? u32{IBV_SEND_SIGNALED} : 0};
        return requests_[count_++];
    }

    std::span<ibv_send_wr> requests() { return {requests_.data(), count_}; }

private:
    u32 count_ = 0;
    std::array<ibv_send_wr, capacity> requests_;
    std::array<std::array<ibv_sge, abi::limits::sges>, capacity> sges_;
};

void CardQp::post_sends() {
    SendBatch batch;
    queue::SendRequest request;
    for (u32 index = posted_sends_; index != sq.tail; ++index) {
        // Only a flush that the card reports can show that the unsignaled requests before it have ended.
        if (state() == abi::QpState::error) {
            batch.add(secret_ ^ index, true);
            break;
        }
        if (batch.requests().size() == SendBatch::capacity ||
            (is_datagram() && card_send_cq_.extra_entries == Card::spare_entries)) {
            wake();
            break;
        }
        QpError error = read_send(index, request);
        if (!error && index == posted_sends_) error = send_refusal_;
        ibv_ah* path = nullptr;
        if (!error && is_datagram() && !find_handle(request, index, path, error)) break;
        if (error) {
            if (post(batch)) hold_back(request, error);
            return;
        }
        ibv_send_wr& added = batch.add(secret_ ^ index, signal_all || request.has(abi::send_flag::signaled));
        describe(request, added);
        added.num_sge = static_cast<int>(request.sges.count);
        domain_of(*pd).translate(request.sges, added.sg_list);
        if (!is_datagram()) continue;
        added.wr.ud = {path, request.wqe.wr.ud.remote_qpn & mask_24_bits, request.wqe.wr.ud.remote_qkey};
        added.send_flags &= ~IBV_SEND_FENCE;
        // So that its address handle is known to be free again.
        ask_for_completion(added);
    }
    post(batch);
}

void CardQp::ask_for_completion(ibv_send_wr& request) {
    if ((request.send_flags & IBV_SEND_SIGNALED) != 0) return;
    request.send_flags |= IBV_SEND_SIGNALED;
    request.wr_id ^= is_extra;
    ++extra_entries_;
    ++card_send_cq_.extra_entries;
}

// Returns whether the card took all of the batch.
bool CardQp::post(SendBatch& batch) {
    const std::span<ibv_send_wr> requests = batch.requests();
    if (requests.empty()) return true;
    // This frees the guest's slots, as the software back end would. A stalled RC QP can hold its entries for long,
    // so half are left for datagrams.
    if (card_send_cq_.extra_entries < Card::spare_entries / 2) ask_for_completion(requests.back());
    ibv_send_wr* refused = nullptr;
    const int code = ibv_post_send(qp_.get(), requests.data(), &refused);
    // A card that fails as it is rung names no request.
    const auto count = static_cast<u32>(code == 0 || refused == nullptr ? requests.size() : refused - requests.data());
    posted_sends_ += count;
    backend.counters.posted_sends += count;
    if (count != 0) tail_is_signaled_ = (requests[count - 1].send_flags & IBV_SEND_SIGNALED) != 0;
    poller.mark_busy(card_send_cq_);
    poller.mark_busy(rm::priv_of<CardCq>(*recv_cq));
    if (code == 0) return true;
    const QpError error{Cause::card_error, {PVRDMA_WC_LOC_QP_OP_ERR, static_cast<u64>(code)}};
    for (const ibv_send_wr& left : requests.subspan(count)) {
        if (((left.wr_id ^ secret_) & is_extra) == 0) continue;
        --extra_entries_;
        --card_send_cq_.extra_entries;
    }
    if (refused == nullptr) {
        fail(error);
    } else if (state() == abi::QpState::rts) {
        send_refusal_ = error;
        wake();
    }
    return false;
}

// Completions keep their order, so a request that the card will not get waits until it is the oldest.
void CardQp::hold_back(const queue::SendRequest& request, const QpError& error) {
    if (state() != abi::QpState::rts) return;
    if (sq.head != posted_sends_) {
        if (!tail_is_signaled_ && !post_marker()) fail(error);
        return;
    }
    send_refusal_ = {};
    // A datagram for which there is no route is lost like any other.
    const bool is_lost = error.cause == Cause::no_route;
    if (is_lost) report(error);
    settle_send(request, is_lost ? QpError{} : error);
    ++posted_sends_;
    wake();
}

// The card says nothing when unsignaled requests succeed. So an empty, signaled WRITE follows them, in the place of the
// request that is held back. Only RC needs one, because every datagram is signaled.
bool CardQp::post_marker() {
    ibv_send_wr marker{.wr_id = secret_ ^ (is_marker | (posted_sends_ - 1)),
                       .opcode = IBV_WR_RDMA_WRITE,
                       .send_flags = IBV_SEND_SIGNALED};
    ibv_send_wr* refused = nullptr;
    tail_is_signaled_ = ibv_post_send(qp_.get(), &marker, &refused) == 0;
    poller.mark_busy(card_send_cq_);
    return tail_is_signaled_;
}

void CardQp::finish_marker(const ibv_wc& entry) {
    // Any of them that failed has had a completion of its own.
    while (sq.head != posted_sends_) poller.completions.retire(sq);
    wake();
    if (entry.status == IBV_WC_WR_FLUSH_ERR) return note_failure(entry, true);
    // At once: a peer that allows no WRITEs has refused the marker, and the flushes that follow must not come first.
    if (state() == abi::QpState::rts && !changing_) post_sends();
}

// Returns false if the request has to wait for its handle.
bool CardQp::find_handle(const queue::SendRequest& request, u32 index, ibv_ah*& found, QpError& error) {
    AddressHandles::Path path{.gid_epoch = backend.gid_epoch};
    error = address_of(request, path.source, path.address);
    if (error) return true;
    path.address.dmac = {};
    AddressHandles::Entry* const entry = handles_.find(path, poller.now());
    if (entry == nullptr) {
        fetch_handle(path);
        return false;
    }
    entry->last_use = index;
    found = entry->handle.get();
    error = {entry->failure};
    return true;
}

void CardQp::fetch_handle(const AddressHandles::Path& path) {
    if (std::exchange(awaits_handle_, true)) return;
    backend.slow_path.post([&owner = poller, domain = domain_of(*pd).pd, path, qpn = number, secret = secret_] {
        AddressHandles::Entries exchanged = AddressHandles::make(owner.backend, domain, path);
        owner.backend.on_core([&] {
            auto* const qp = static_cast<CardQp*>(owner.find(qpn));
            if (qp == nullptr || qp->secret_ != secret) return;
            qp->handles_.add(exchanged, qp->sq);
            qp->awaits_handle_ = false;
            qp->wake();
        });
    });
}

}  // namespace pvroce::offload

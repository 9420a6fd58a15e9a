// From send requests to packets.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

using abi::is_local;
using abi::QpType;
using wire::Operation;

Operation data_operation(u32 opcode, bool first, bool last) {
    if (last && opcode == PVRDMA_WR_SEND_WITH_INV) {
        return first ? Operation::send_only_invalidate : Operation::send_last_invalidate;
    }
    // SENDs and WRITEs number their six packet types alike.
    const bool write = opcode == PVRDMA_WR_RDMA_WRITE || opcode == PVRDMA_WR_RDMA_WRITE_WITH_IMM;
    const bool immediate = opcode == PVRDMA_WR_SEND_WITH_IMM || opcode == PVRDMA_WR_RDMA_WRITE_WITH_IMM;
    const u8 ending = raw(first ? Operation::send_only : Operation::send_last) + (immediate ? 1 : 0);
    const u8 position = last ? ending : raw(first ? Operation::send_first : Operation::send_middle);
    return static_cast<Operation>(raw(write ? Operation::write_first : Operation::send_first) + position);
}

wire::Kind kind_of(u32 opcode) {
    switch (opcode) {
    case PVRDMA_WR_RDMA_WRITE:
    case PVRDMA_WR_RDMA_WRITE_WITH_IMM: return wire::Kind::write;
    case PVRDMA_WR_RDMA_READ: return wire::Kind::read;
    case PVRDMA_WR_ATOMIC_CMP_AND_SWP:
    case PVRDMA_WR_ATOMIC_FETCH_AND_ADD: return wire::Kind::atomic;
    default: return is_local(opcode) ? wire::Kind::invalid : wire::Kind::send;
    }
}

}  // namespace

bool Requester::transmit(TxBatch& batch, u32 budget) {
    if (rnr_until_ != never) return false;
    return probe_packets_due_ != 0 ? send_probe(batch) : send_burst(batch, budget);
}

// A probe is the oldest packet and the newest. If any between them are missing, the newest draws a NAK. If the path
// is only slow, nothing else is sent twice.
bool Requester::send_probe(TxBatch& batch) {
    const Psn resume = next_;
    seek(probe_packets_due_ == 2 ? unacked_ : resume.previous());
    send_burst(batch, 1);
    if (!flight_) return true;
    --probe_packets_due_;
    seek(resume);
    return true;
}

bool Requester::send_burst(TxBatch& batch, u32 budget) {
    const u32 mark = batch.size();
    const Psn start = next_;
    const u32 oldest = qp_.sq.head;
    if (qp_.engine().uses_fast_paths) send_singles(batch, budget);
    const u32 singles = batch.size() - mark;
    bool progress = (singles != budget && send_packets(batch, budget - singles, false)) || singles != 0;
    if (!qp_.engine().copier.finish()) {
        // Some payload could not be read. Go again one packet at a time, to learn whose it was.
        batch.truncate(mark);
        if (!flight_) return true;
        seek(start);
        progress = send_packets(batch, budget, true);
    }
    batch.append_icrc();
    if (!flight_) return progress;
    if (batch.size() != mark) note_sent();
    if (qp_.type != QpType::rc) advance_to(next_);
    retire_finished();
    // A bad request may have been waiting to be the oldest.
    return progress || qp_.sq.head != oldest;
}

bool Requester::send_packets(TxBatch& batch, u32 budget, bool one_by_one) {
    mem::Copier& copier = qp_.engine().copier;
    bool progress = false;
    for (; budget != 0 && window_is_open(); --budget, progress = true) {
        if (cursor_ == started_ && !start_next()) break;
        const StartedRequest& started = record(cursor_);
        if (long_reads_ != 0 && started.awaits_response() && has_most_reads_out()) break;
        if (started.packets != 0) {
            const u32 mark = batch.size();
            QpError error = load(flight_->sending, cursor_);
            if (!error) error = send_packet(batch, started, flight_->sending.request);
            if (one_by_one && !copier.finish() && !error) error = {Cause::memory_fault};
            if (error) {
                batch.truncate(mark);
                refuse(cursor_, error, started.opcode);
                break;
            }
            if (next_ < sent_) {
                qp_.traffic().retransmissions += 1;
                ++qp_.totals.retransmissions;
            }
            next_ = end_of_packet(started);
        }
        if (next_ == started.end()) ++cursor_;
    }
    return progress;
}

// Each piece of a long READ takes one of the responder's places.
bool Requester::has_most_reads_out() const {
    u64 count = 0;
    for (u32 index = qp_.sq.head; index != started_ && record(index).first < next_; ++index) {
        const StartedRequest& started = record(index);
        const auto from = static_cast<u32>(std::max(unacked_, started.first) - started.first);
        const auto to = static_cast<u32>(std::min(next_, started.end()) - started.first);
        if (started.awaits_response() && to > from)
            count += divide_up(to, tunables::read_piece) - from / tunables::read_piece;
    }
    return count >= std::max<u8>(qp_.attributes.max_rd_atomic, 1);
}

// The PSN after those that the next packet takes.
Psn Requester::end_of_packet(const StartedRequest& started) const {
    if (!started.awaits_response()) return next_ + 1;
    const u32 piece = static_cast<u32>(next_ - started.first) / tunables::read_piece;
    return started.first + std::min((piece + 1) * tunables::read_piece, started.packets);
}

bool Requester::window_is_open() const {
    const auto in_flight = static_cast<u32>(next_ - unacked_);
    if (one_packet_) return in_flight == 0;
    return in_flight < window_ || !answer_asked_ || probe_packets_due_ != 0;
}

// A paced QP sends so seldom that silence would be taken for a loss.
bool Requester::wants_ack() const {
    const u32 interval = std::max(std::bit_floor(window_) / tunables::acks_per_window, 1U);
    const bool fills_window = static_cast<u32>(next_ - unacked_) + 1 >= window_;
    return one_packet_ || fills_window || probe_packets_due_ != 0 || ((next_.value() + 1) & (interval - 1)) == 0 ||
           qp_.rate_control.is_limited();
}

bool Requester::start_next() {
    const queue::WorkQueue& sq = qp_.sq;
    if (started_ == sq.tail || started_ - sq.head == tunables::requests_in_flight || qp_.state() != abi::QpState::rts) {
        return false;
    }
    if (!flight_) flight_ = qp_.engine().take_flight(started_);
    sq.prefetch(started_ + tunables::prefetched_requests);
    flight_->sending.index.reset();
    queue::SendRequest& request = flight_->sending.request;
    QpError error = sq.read(started_, request);
    if (!error) error = request.check(qp_.type, qp_.device().mtu);
    const u32 opcode = request.wqe.opcode;
    const auto length = static_cast<u32>(request.sges.length);
    // In place, as a copy would stall on these small stores. It counts only once started_ has passed it.
    StartedRequest& started = record(started_);
    started.wr_id = request.wqe.wr_id;
    started.first = end_;
    started.packets = 0;
    started.length = length;
    started.opcode = static_cast<u8>(opcode);
    started.signaled = qp_.signal_all || request.has(abi::send_flag::signaled);
    if (!error) {
        const bool reads_full = awaiting_response_ >= std::max<u8>(qp_.attributes.max_rd_atomic, 1);
        if ((started.awaits_response() && reads_full) ||
            (request.has(abi::send_flag::fence) && awaiting_response_ != 0)) {
            return false;
        }
        // An earlier request may have to be sent again from the memory that this one would invalidate.
        if (opcode == PVRDMA_WR_LOCAL_INV && sq.head != started_) return false;
        if (injected_ == PVRDMA_WC_SUCCESS) injected_ = qp_.injected_status(kind_of(opcode));
        if (injected_ != PVRDMA_WC_SUCCESS) {
            error = {Cause::injected};
        } else if (is_local(opcode)) {
            error = run_locally(request);
        }
    }
    if (error) {
        refuse(started_, error, opcode);
        return false;
    }

    const bool is_atomic = started.awaits_response() && opcode != PVRDMA_WR_RDMA_READ;
    if (!is_local(opcode)) started.packets = is_atomic ? 1 : qp_.packets_for(length);
    if (started.awaits_response()) ++awaiting_response_;
    if (started.is_long_read()) ++long_reads_;
    end_ += started.packets;
    flight_->sending.index = started_++;
    return true;
}

QpError Requester::run_locally(const queue::SendRequest& request) const {
    const abi::SendWqe& wqe = request.wqe;
    const queue::KeyTable& keys = qp_.adapter.keys;
    if (wqe.opcode == PVRDMA_WR_LOCAL_INV) return keys.invalidate(qp_.accessor(), Key{wqe.ex.invalidate_rkey});
    if (wqe.opcode == PVRDMA_WR_BIND_MW) {
        return keys.bind(qp_.accessor(), pvroce::load<abi::WindowBinding>(bytes_of(wqe.wr).data()));
    }
    const auto& fast = wqe.wr.fast_reg;
    return keys.register_fast(qp_.accessor(), {Key{fast.rkey}, fast.access_flags, fast.iova_start, fast.length,
                                               GuestAddress{fast.pl_pdir_dma}, fast.page_list_len, fast.page_shift});
}

QpError Requester::send_packet(TxBatch& batch, const StartedRequest& started, const queue::SendRequest& request) {
    const abi::SendWqe& wqe = request.wqe;
    const u32 offset = static_cast<u32>(next_ - started.first) * qp_.mtu();
    wire::Headers headers = qp_.new_headers(next_);
    headers.address = wqe.wr.rdma.remote_addr + offset;
    headers.rkey = Key{wqe.wr.rdma.rkey};
    headers.length = started.length - offset;

    if (started.awaits_response()) {
        Operation operation = Operation::read_request;
        headers.length = std::min(headers.length, static_cast<u32>(end_of_packet(started) - next_) * qp_.mtu());
        if (started.opcode != PVRDMA_WR_RDMA_READ) {
            const bool is_swap = started.opcode == PVRDMA_WR_ATOMIC_CMP_AND_SWP;
            operation = is_swap ? Operation::compare_swap : Operation::fetch_add;
            headers.rkey = Key{wqe.wr.atomic.rkey};
            headers.operand = is_swap ? wqe.wr.atomic.swap : wqe.wr.atomic.compare_add;
            headers.compare = is_swap ? wqe.wr.atomic.compare_add : 0;
        }
        headers.opcode = wire::opcode(wire::Service::rc, operation);
        headers.ack_request = answer_asked_ = true;
        batch.add(qp_, qp_.header_template, headers, 0);
        return {};
    }

    const bool last = next_ + 1 == started.end();
    headers.opcode = wire::opcode(qp_.service(), data_operation(started.opcode, offset == 0, last));
    headers.immediate =
        started.opcode == PVRDMA_WR_SEND_WITH_INV ? wqe.ex.invalidate_rkey : swap_bytes(wqe.ex.imm_data);
    headers.solicited = last && started.opcode != PVRDMA_WR_RDMA_WRITE && request.has(abi::send_flag::solicited);
    if (qp_.is_datagram()) return send_datagram(batch, headers, request);
    headers.ack_request = answer_asked_ = qp_.type == QpType::rc && (last || wants_ack());
    return add_payload(batch, qp_.header_template, headers, request, offset, std::min(headers.length, qp_.mtu()));
}

QpError Requester::send_datagram(TxBatch& batch, wire::Headers& headers, const queue::SendRequest& request) {
    const auto& datagram = request.wqe.wr.ud;
    const abi::AddressVector& vector = datagram.av;
    const abi::AddressAttributes address = abi::attributes_of(vector);
    const rm::GidEntry* const source = qp_.device().gids.at(vector.gid_index);
    if (source == nullptr || source->gid.is_ipv4() != address.dgid.is_ipv4())
        return {Cause::bad_gid, {vector.gid_index}};

    constexpr u32 use_own_qkey = 1U << 31;
    headers.dest_qp = Qpn{datagram.remote_qpn & mask_24_bits};
    headers.source_qp = qp_.number;
    headers.qkey = (datagram.remote_qkey & use_own_qkey) != 0 ? qp_.attributes.qkey : datagram.remote_qkey;
    const wire::HeaderTemplate header_template{qp_.route(*source, address, headers.dest_qp)};
    return add_payload(batch, header_template, headers, request, 0, headers.length);
}

QpError Requester::add_payload(TxBatch& batch, const wire::HeaderTemplate& header_template,
                               const wire::Headers& headers, const queue::SendRequest& request, u32 offset, u32 size) {
    wire::TxDescriptor& descriptor = batch.add(qp_, header_template, headers, size);
    if (request.inline_data == nullptr) return qp_.gather(request.sges, offset, descriptor);
    descriptor.fill(descriptor.payload().data(), request.inline_data + offset, size);
    return {};
}

// Completions keep their order, so a bad request waits, and is found bad again when it is the oldest.
void Requester::refuse(u32 index, const QpError& error, u32 opcode) {
    if (index == qp_.sq.head)
        fail_oldest(error.cause == Cause::injected ? injected_ : queue::local_status(error.cause, opcode), error);
}

}  // namespace pvroce::roce

// The usual small message: an RC WRITE or SEND of one packet, in one piece of mapped memory, with nothing amiss.
// These take only that case, and leave every other, and every error, untouched for the general code.
#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

constexpr u8 single_write = wire::opcode(wire::Service::rc, wire::Operation::write_only);
constexpr u8 single_send = wire::opcode(wire::Service::rc, wire::Operation::send_only);

}  // namespace

[[gnu::flatten]] void Requester::send_singles(TxBatch& batch, u32 budget) {
    queue::WorkQueue& sq = qp_.sq;
    Engine& engine = qp_.engine();
    const auto in_flight = static_cast<u32>(next_ - unacked_);
    if (cursor_ != started_ || next_ != sent_ || one_packet_ || probe_packets_due_ != 0 || in_flight >= window_ ||
        qp_.type != abi::QpType::rc || qp_.state() != abi::QpState::rts || injected_ != PVRDMA_WC_SUCCESS) {
        return;
    }
    const u32 first = started_;
    const u32 stop = first + std::min({budget, window_ - in_flight, sq.tail - first,
                                       tunables::requests_in_flight - (first - sq.head)});
    const queue::KeyTable& keys = qp_.adapter.keys;
    const queue::Accessor accessor = qp_.accessor();
    queue::KeyTable::Recent recent;
    u32 index = first;
    for (; index != stop; ++index) {
        sq.prefetch(index + tunables::prefetched_requests);
        const u8* const slot = sq.slot(index);
        const auto opcode = load_once<u32>(slot + offsetof(abi::SendWqe, opcode));
        const auto flags = load_once<u32>(slot + offsetof(abi::SendWqe, send_flags));
        if ((opcode != PVRDMA_WR_RDMA_WRITE && opcode != PVRDMA_WR_SEND) || (flags & abi::send_flag::fence) != 0) break;
        const u8* data = slot + sizeof(abi::SendWqe);
        u32 length = 0;
        if (sq.max_inline != 0 && (flags & abi::send_flag::inline_data) != 0) {
            length = load_once<u32>(slot + offsetof(abi::SendWqe, total_len));
            if (length > std::min(sq.max_inline, qp_.mtu())) break;
        } else {
            if (load_once<u32>(slot + offsetof(abi::SendWqe, num_sge)) != 1 || sq.max_sges == 0) break;
            const auto sge = load_once<abi::Sge>(data);
            length = sge.length;
            data = length - 1 < qp_.mtu() ? keys.find_mapped(accessor, {Key{sge.lkey}, sge.addr, length}, 0, recent)
                                          : nullptr;
            if (data == nullptr) break;
        }

        if (engine.injector != nullptr) [[unlikely]] {
            injected_ = qp_.injected_status(opcode == PVRDMA_WR_SEND ? wire::Kind::send : wire::Kind::write);
            if (injected_ != PVRDMA_WC_SUCCESS) break;
        }
        if (!flight_) [[unlikely]]
            flight_ = engine.take_flight(index);
        const Psn psn = next_ + (index - first);
        StartedRequest& started = record(index);
        started.wr_id = load_once<u64>(slot);
        started.first = psn;
        started.packets = 1;
        started.length = length;
        started.opcode = static_cast<u8>(opcode);
        started.signaled = qp_.signal_all || (flags & abi::send_flag::signaled) != 0;
        // Each branch has a constant opcode, and so writes its headers without asking which there are.
        const auto send = [&](u8 packet_opcode, bool solicited) {
            wire::Headers headers = qp_.new_headers(psn);
            headers.opcode = packet_opcode;
            headers.solicited = solicited;
            headers.ack_request = true;
            headers.address = load_once<u64>(slot + offsetof(abi::SendWqe, wr.rdma.remote_addr));
            headers.rkey = load_once<Key>(slot + offsetof(abi::SendWqe, wr.rdma.rkey));
            headers.length = length;
            wire::TxDescriptor& descriptor = batch.add(qp_, qp_.header_template, headers, length);
            descriptor.fill(descriptor.payload().data(), data, length);
        };
        if (opcode == PVRDMA_WR_RDMA_WRITE) {
            send(single_write, false);
        } else {
            send(single_send, (flags & abi::send_flag::solicited) != 0);
        }
    }
    if (index == first) return;
    flight_->sending.index.reset();
    cursor_ = started_ = index;
    end_ = next_ += index - first;
    answer_asked_ = true;
}

[[gnu::flatten]] bool Responder::receive_single(Engine& engine, const wire::Packet& packet,
                                                queue::KeyTable::Recent& recent) {
    const wire::Headers& headers = packet.headers;
    const auto size = static_cast<u32>(packet.payload.size());
    if ((headers.opcode != single_write && headers.opcode != single_send) || headers.psn != expected_ || nak_sent_ ||
        message_ != wire::Kind::invalid || size - 1 >= qp_.mtu() || !qp_.is_routine(packet) || !engine.copier.idle()) {
        return false;
    }
    const queue::KeyTable& keys = qp_.adapter.keys;
    const queue::Accessor accessor{qp_.pd, qp_.number, engine.copier};
    if (headers.opcode == single_write) {
        if (headers.length != size || (qp_.attributes.access & abi::access::remote_write) == 0) return false;
        u8* const to =
            keys.find_mapped(accessor, {headers.rkey, headers.address, size}, abi::access::remote_write, recent);
        if (to == nullptr) return false;
        mem::copy_tail_last(to, packet.payload);
    } else {
        // A QP with an SRQ has an empty ring of its own.
        queue::WorkQueue& rq = qp_.rq;
        if (has_receive_ || rq.head == rq.tail || rq.max_sges == 0 || engine.injector != nullptr) return false;
        rq.prefetch(rq.head + tunables::prefetched_requests);
        const auto wqe = load_once<abi::RecvWqe>(rq.slot(rq.head));
        const auto sge = load_once<abi::Sge>(rq.slot(rq.head) + sizeof wqe);
        u8* const to = keys.find_mapped(accessor, {Key{sge.lkey}, sge.addr, size}, abi::access::local_write, recent);
        if (wqe.num_sge != 1 || sge.length < size || to == nullptr) return false;
        copy_short(to, packet.payload.data(), size);
        abi::Cqe entry = qp_.new_completion(wqe.wr_id, PVRDMA_WC_RECV);
        entry.byte_len = size;
        entry.src_qp = qp_.attributes.dest_qpn;
        engine.completions.retire(rq);
        qp_.complete(*qp_.recv_cq, entry, headers.solicited);
    }
    expected_ += 1;
    ++msn_;
    if (headers.ack_request) {
        syndrome_ = wire::syndrome::ack;
        engine.schedule_answer(qp_);
    }
    return true;
}

}  // namespace pvroce::roce

#include "pmd/forwarder.hpp"

#include "emu/base/log.hpp"

namespace pvroce::pmd {

Result<> Fabric::prepare(u32 cores) {
    // For each core: a full inbox, the outbox, the frames that wait for other cores, and those that the uplink holds.
    const u32 waiting = cores > 1 ? Mailbox::most_waiting : 0;
    const u32 buffers = Mailbox::size + roce::TxBatch::capacity + waiting +
                        (port ? Port::queue_size + Port::descriptors + 2 * roce::TxBatch::capacity : 0);
    PVROCE_LET(made, make_pool(cores * buffers, wire::buffer_size, cores));
    pool = std::move(made);
    for (u32 id = 0; id < cores; ++id) {
        PVROCE_LET(wakeup, make_eventfd());
        mailboxes.emplace_back().wakeup = std::move(wakeup);
    }
    return {};
}

Forwarder::Forwarder(Fabric& fabric, u32 id, roce::Engine& engine)
    : fabric_{fabric}, id_{id}, engine_{engine}, port_{fabric.port.get()}, outbound_(fabric.mailboxes.size()) {
    for (Outbound& outbound : outbound_) outbound.waiting.reserve(roce::TxBatch::capacity);
    engine.find_backlog = std::bind_front(&Forwarder::find_backlog, this);
    engine.find_adapter = [&fabric](const Mac& mac) {
        const FdbEntry* const entry = fabric.roce_switch.find(mac);
        return entry != nullptr ? entry->adapter : nullptr;
    };
    for_uplink_.reserve(roce::TxBatch::capacity + Port::burst_size);
}

bool Forwarder::turn() {
    const Instruments::Set& set = fabric_.instruments.get();
    instruments_ = set.faults.empty() && set.captures.empty() ? nullptr : &set;
    engine_.injector = set.fails_requests ? &fabric_.instruments : nullptr;

    bool worked = has_outbound_ && hand_over();
    const u64 full = full_egresses();
    const bool takes_more = !is_pushed_back();
    worked |= receive_from_other_cores();
    if (takes_more && delayed_.deadline() <= engine_.now()) worked |= release_delayed();
    if (takes_more && port_ != nullptr) worked |= receive_from_uplink();
    engine_.set_full_egresses(full);
    if (replace_buffers() && engine_.has_work()) worked |= transmit();
    // Others are told of frames only now, when this core has finished reading them.
    if (has_outbound_) hand_over();
    if (port_ == nullptr) return worked;
    if (!for_uplink_.empty()) port_->enqueue(id_, for_uplink_);
    note_uplink_burst(for_uplink_.size());
    for_uplink_.clear();
    return port_->drain(id_, engine_.now()) || worked;
}

bool Forwarder::must_poll() const {
    if (has_outbound_ || engine_.is_holding()) return true;
    if (port_ == nullptr) return false;
    const bool listens = id_ < port_->queues && port_->wakeup_fd() < 0 && port_->up;
    return listens || port_->has_backlog(id_);
}

bool Forwarder::has_mail() const {
    return !fabric_.mailboxes[id_].inbox.empty() || (port_ != nullptr && port_->has_fresh_backlog(id_));
}

bool Forwarder::receive_from_other_cores() {
    Ring<Mailbox::Delivery>& inbox = fabric_.mailboxes[id_].inbox;
    if (inbox.empty()) return false;
    std::array<Mailbox::Delivery, roce::tunables::burst> burst;
    const std::span deliveries{burst.data(), inbox.pop(burst)};
    for (const Delivery& delivery : deliveries) {
        const FdbEntry* const entry = fabric_.roce_switch.find(delivery.to.device);
        entry != nullptr ? (void)deliver(delivery, *entry) : take_notice(delivery, nullptr);
    }
    engine_.end_receiving();
    for (const Mailbox::Delivery& delivery : deliveries) rte_pktmbuf_free(delivery.buffer);
    return true;
}

bool Forwarder::receive_from_uplink() {
    if (!port_->up.load(std::memory_order_acquire)) return false;
    bool any = false;
    for (u32 queue = id_; queue < port_->queues; queue += outbound_.size()) {
        std::array<rte_mbuf*, Port::burst_size> room;
        const Burst frames = port_->receive(queue, room);
        for (rte_mbuf* const buffer : frames) {
            u8* const start = bytes_in(buffer).data();
            if (port_->tap_mac && wire::destination_mac(start) == port_->mac) store(start, *port_->tap_mac);
            // Some ports, and some networks, show us our own frames.
            if (fabric_.roce_switch.find(wire::source_mac(start)) != nullptr) {
                port_->counters.count(Cause::foreign_frame);
            } else if (instruments_ == nullptr || inspect(bytes_in(buffer), nullptr)) {
                route(buffer, nullptr, nullptr);
            }
        }
        engine_.end_receiving();
        rte_pktmbuf_free_bulk(frames.data(), frames.size());
        note_uplink_burst(frames.size());
        any = any || !frames.empty();
    }
    return any;
}

bool Forwarder::transmit() {
    tx_batch_.reset(frames_);
    engine_.transmit(tx_batch_);
    for (u32 index = 0; index < tx_batch_.size();) {
        const auto& [descriptor, sender] = tx_batch_.frames()[index];
        rte_mbuf*& buffer = buffers_[index++];
        last_receiver_ = nullptr;
        buffer->data_off = static_cast<u16>(descriptor.frame - static_cast<u8*>(buffer->buf_addr));
        set_size(buffer, descriptor.size);
        if (instruments_ == nullptr || inspect(bytes_in(buffer), sender)) route(buffer, &sender->adapter, sender);
        // All of a connected QP's frames have one address, so a run of them for this core is switched once.
        if (last_receiver_ != nullptr && engine_.uses_fast_paths && !sender->is_datagram() &&
            !wire::destination_mac(descriptor.frame).is_group()) {
            receive_run(*last_receiver_, index);
        }
        if (rte_mbuf_refcnt_read(buffer) == 1) continue;
        rte_pktmbuf_free(std::exchange(buffer, nullptr));
        buffers_missing_ = true;
    }
    engine_.end_receiving();
    return tx_batch_.size() != 0;
}

// Takes the frames from `index` on that have the same sender as the one before.
void Forwarder::receive_run(roce::QueuePair& receiver, u32& index) {
    // Such a fault acts on a QP as it sees a frame, so the frames before have to have been received.
    if (instruments_ != nullptr && instruments_->fails_qps) return;
    const auto frames = tx_batch_.frames();
    roce::QueuePair* const sender = frames[index - 1].sender;
    u32 start = index;
    for (; index < frames.size() && frames[index].sender == sender; ++index) {
        const wire::TxDescriptor& descriptor = frames[index].descriptor;
        if (instruments_ == nullptr || inspect({descriptor.frame, descriptor.size}, sender)) continue;
        engine_.receive(receiver, frames.subspan(start, index - start));
        start = index + 1;
    }
    engine_.receive(receiver, frames.subspan(start, index - start));
}

// Whoever keeps the buffer takes a reference. A frame from the uplink has no origin, and a delayed one no sender.
void Forwarder::route(rte_mbuf* buffer, const roce::Adapter* origin, roce::QueuePair* sender) {
    const ConstBytes frame = bytes_in(buffer);
    const auto to_qp = [&](const FdbEntry& entry, Qpn qpn, const wire::KnownIcrc& known) {
        const u8 egress = deliver({buffer, {entry.id, qpn}}, entry, known);
        if (sender != nullptr) sender->last_egress = egress;
    };
    if (fabric_.roce_switch.route(origin, frame, to_qp)) return;
    if (origin != nullptr && port_ != nullptr && !origin->device.isolated) return send_out(buffer, *origin, sender);
    if (wire::destination_mac(frame.data()).is_group()) return;
    if (sender != nullptr) {
        sender->report({Cause::no_route});
    } else if (origin != nullptr) {
        origin->device.counters.count(Cause::no_route);
    } else {
        port_->counters.count(Cause::foreign_frame);
    }
}

u8 Forwarder::deliver(const Delivery& delivery, const FdbEntry& entry, const wire::KnownIcrc& known) {
    const Qpn qpn = delivery.to.qpn;
    roce::QueuePair* const qp = entry.adapter->find(qpn);
    const u32 owner = qp != nullptr ? qp->core.load(std::memory_order_acquire) : id_;
    if (owner != id_) {
        queue_for(owner, delivery, entry);
        return static_cast<u8>(owner);
    }
    if (delivery.kind != Delivery::Kind::frame) {
        take_notice(delivery, qp);
    } else if (qp != nullptr) {
        engine_.receive(*(last_receiver_ = qp), bytes_in(delivery.buffer), known);
    } else {
        // In a damaged frame, the QP number means nothing.
        wire::Packet packet;
        const Cause damage = wire::parse(bytes_in(delivery.buffer), packet);
        const QpError error{damage != Cause::none ? damage : Cause::unknown_qp, {raw(qpn)}};
        if (log::enabled(log::Level::debug)) entry.adapter->cores().report({error, 0, qpn});
        entry.adapter->device.counters.count(error.cause);
    }
    return roce::egress::none;
}

void Forwarder::send_out(rte_mbuf* buffer, const roce::Adapter& origin, roce::QueuePair* sender) {
    if (sender != nullptr) {
        sender->last_egress = roce::egress::uplink;
        sender->uplink_position = port_->next_position(id_) + static_cast<u32>(for_uplink_.size());
    }
    if (port_->fits(bytes_in(buffer))) {
        rte_mbuf_refcnt_update(buffer, 1);
        for_uplink_.push_back(buffer);
    } else if (sender != nullptr) {
        sender->report({Cause::frame_too_long, {buffer->data_len, port_->mtu}});
    } else {
        origin.device.counters.count(Cause::frame_too_long);
    }
}

void Forwarder::note_uplink_burst(std::size_t frames) {
    if (frames >= Port::burst_size && port_->wakeup_fd() < 0) last_stream_ = engine_.now();
}

bool Forwarder::replace_buffers() {
    if (!buffers_missing_) return true;
    for (u32 index = 0; index < buffers_.size(); ++index) {
        if (buffers_[index] == nullptr) buffers_[index] = rte_pktmbuf_alloc(fabric_.pool.get());
        if (buffers_[index] == nullptr) return false;
        frames_[index] = static_cast<u8*>(buffers_[index]->buf_addr) + RTE_PKTMBUF_HEADROOM;
    }
    buffers_missing_ = false;
    return true;
}

}  // namespace pvroce::pmd

#include "harness/workload.hpp"

#include "emu/base/spin_lock.hpp"

namespace pvroce::harness {
namespace {

constexpr std::chrono::seconds longest_stall{10};

u64 ram_for(const WorkloadOptions& options, u64 memory) {
    const u64 rings =
        (options.qps + options.idle_qps) * 8 * page_size + u64{options.qps} * options.depth * (256 + 256 * options.cqs);
    return std::bit_ceil(memory + memory / 256 + rings + (u64{16} << 20));
}

// No two messages, and no two words of one, are alike.
u64 payload_word(u32 lane, u32 message, u64 offset) {
    return (u64{lane} << 32 | message) * 0x9e3779b97f4a7c15 + offset + 1;
}

template <class Visit>
void each_word(Bytes message, Visit visit) {
    for (u64 offset = 0; offset < message.size(); offset += sizeof(u64)) {
        visit(offset, &message[offset], std::min<u64>(sizeof(u64), message.size() - offset));
    }
}

void require_success(const abi::Cqe& entry) {
    if (entry.status != PVRDMA_WC_SUCCESS) {
        throw std::runtime_error{
            fmt::format("a request failed with status {} and vendor error {}", entry.status, entry.vendor_err)};
    }
}

}  // namespace

Workload::End::End(pmd::DataPlane& plane, const WorkloadOptions& options, u8 number, u64 ram)
    : gid{options.card.empty() ? Gid::from_ipv4(std::array<u8, 4>{192, 0, 2, number}.data()) : options.card_address},
      device{or_throw(daemon::ServedDevice::open(plane, fmt::format("bench{}", number), {{2, 0, 0, 0, 0, number}},
                                                 wire::largest_path_mtu, {options.card}))},
      driver{{device->device_context(), claims, 0}, ram} {
    driver.boot();
    driver.bind(0, gid);
}

Workload::Workload(pmd::DataPlane& plane, const WorkloadOptions& options)
    : options_{options},
      signal_interval_{options.signal_interval()},
      memory_{options.checked ? u64{options.qps} * options.depth * options.size
                              : std::max<u64>(options.memory, options.size) * options.cqs},
      memory_per_cq_{memory_ / options.cqs},
      requester_{plane, options, 1, ram_for(options, memory_)},
      responder_{plane, options, 2, ram_for(options, memory_)} {
    const bool reads = options.verb == Verb::read;
    source_ = (reads ? responder_ : requester_).driver.make_buffer(memory_);
    destination_ = (reads ? requester_ : responder_).driver.make_buffer(memory_);
    std::ranges::fill(source_.bytes, 0xa5);
    std::ranges::fill(destination_.bytes, 0);
    // Twice the most that can be outstanding, because a CQ's head is published in batches.
    const u32 entries = std::bit_ceil(2 * options.qps * options.depth);
    for (u32 i = 0; i < options.cqs; ++i) {
        send_cqs_.push_back(requester_.driver.make_cq(entries));
        recv_cqs_.push_back(responder_.driver.make_cq(entries));
    }
    for (u32 i = 0; i < options.idle_qps; ++i) connect(1, 0);
    for (u32 i = 0; i < options.qps; ++i) lanes_.push_back(connect(options.depth, i % options.cqs));
}

Workload::Lane Workload::connect(u32 depth, u32 cq_index) {
    const DriverCq& send_cq = send_cqs_[cq_index];
    const DriverCq& recv_cq = recv_cqs_[cq_index];
    const Lane lane{requester_.driver.make_qp(send_cq, send_cq, {.depth = depth}),
                    responder_.driver.make_qp(recv_cq, recv_cq, {.depth = depth}), cq_index * memory_per_cq_};
    const auto bring_up = [this](End& end, const DriverQp& qp, End& peer, const DriverQp& peer_qp) {
        abi::QpAttributes attributes = attributes_towards(peer.device->device().mac, peer.gid, peer_qp.number);
        attributes.path_mtu = abi::mtu_code(options_.mtu);
        end.driver.bring_up(qp, attributes);
    };
    bring_up(requester_, lane.requester, responder_, lane.responder);
    bring_up(responder_, lane.responder, requester_, lane.requester);
    return lane;
}

double Workload::run(Duration duration) {
    hungry_.clear();
    for (u32 lane = 0; lane < lanes_.size(); ++lane) hungry_.push_back(lane);
    const Time start = Clock::now();
    Time now = start;
    u64 messages = 0;
    // The time runs until the last message has completed.
    for (Time progress = start; now - start < duration || outstanding_ != 0; now = Clock::now()) {
        if (now - start < duration) {
            for (const u32 lane : hungry_) fill(lane);
        }
        hungry_.clear();
        u64 reaped = 0;
        for (DriverCq& cq : send_cqs_) reaped += reap(cq);
        for (DriverCq& cq : recv_cqs_) {
            while (const auto entry = cq.poll()) require_success(*entry);
        }
        messages += reaped;
        if (reaped != 0) progress = now;
        if (reaped == 0) options_.naps ? nap() : relax_cpu();
        if (now - progress > longest_stall) throw std::runtime_error{"the transfer stalled"};
    }
    return static_cast<double>(messages) / std::chrono::duration<double>{now - start}.count();
}

Duration Workload::latency(Duration duration) {
    Lane& lane = lanes_.front();
    const std::atomic_ref arrived{destination_.bytes[options_.size - 1]};
    std::vector<Duration> samples;
    const Time end = Clock::now() + duration;
    for (Time start = Clock::now(); start < end || lane.posted % signal_interval_ != 0; start = Clock::now()) {
        const u8 mark = source_.bytes[options_.size - 1] = arrived + 1;
        position_ = 0;
        post(0);
        requester_.driver.ring_send(lane.requester);
        for (u32 spins = 1; arrived != mark; ++spins) {
            if (spins % 4096 == 0 && Clock::now() - start > longest_stall)
                throw std::runtime_error{"a WRITE never came"};
        }
        samples.push_back(Clock::now() - start);
        reap(send_cqs_.front());
        hungry_.clear();
    }
    run({});
    std::ranges::sort(samples);
    return samples[samples.size() / 2];
}

void Workload::fill(u32 lane_index) {
    Lane& lane = lanes_[lane_index];
    // The device works on one batch while the next is written.
    constexpr u32 batch = 32;
    for (u32 count = 1; lane.posted - lane.completed < options_.depth; ++count) {
        post(lane_index);
        if (count % batch != 0 && lane.posted - lane.completed < options_.depth) continue;
        if (options_.verb == Verb::send) responder_.driver.ring_recv(lane.responder);
        requester_.driver.ring_send(lane.requester);
    }
}

void Workload::post(u32 lane_index) {
    Lane& lane = lanes_[lane_index];
    const u32 size = options_.size;
    if (position_ + size > memory_per_cq_) position_ = 0;
    u64 offset = lane.memory_start + std::exchange(position_, position_ + size);
    if (options_.checked) {
        offset = checked_offset(lane_index, lane.posted);
        each_word(source_.bytes.subspan(offset, size), [&](u64 at, u8* word, u64 length) {
            std::memcpy(word, bytes_of(payload_word(lane_index, lane.posted, at)).data(), length);
        });
    }

    const bool reads = options_.verb == Verb::read;
    const Buffer& remote = reads ? source_ : destination_;
    const abi::Sge local = (reads ? destination_ : source_).sge(offset, size);
    // As the guest's provider does, it writes only the fields that count, straight into the ring.
    abi::DriverRing& sq = lane.requester.sq;
    auto& wqe = *reinterpret_cast<abi::SendWqe*>(sq.claim_slot());
    wqe.num_sge = 1;
    *reinterpret_cast<abi::Sge*>(&wqe + 1) = local;
    wqe.wr_id = lane_index;
    wqe.opcode = reads ? PVRDMA_WR_RDMA_READ : options_.verb == Verb::write ? PVRDMA_WR_RDMA_WRITE : PVRDMA_WR_SEND;
    wqe.send_flags = (++lane.posted & (signal_interval_ - 1)) == 0 ? abi::send_flag::signaled : 0;
    wqe.wr.rdma.remote_addr = remote.address(offset);
    wqe.wr.rdma.rkey = raw(remote.key);
    if (options_.verb == Verb::send) {
        const abi::Sge target = destination_.sge(offset, size);
        enqueue(lane.responder.rq, abi::RecvWqe{}, {&target, 1});
    }
    ++outstanding_;
}

u64 Workload::reap(DriverCq& send_cq) {
    u64 messages = 0;
    // Bounded, so that the queues are topped up while the device is still busy.
    for (u32 count = 0; count < 64; ++count) {
        const auto entry = send_cq.poll();
        if (!entry) break;
        require_success(*entry);
        const auto lane_index = static_cast<u32>(entry->wr_id);
        Lane& lane = lanes_.at(lane_index);
        if (options_.checked) compare(lane_index, lane.completed);
        lane.completed += signal_interval_;
        lane.requester.sq.head = lane.responder.rq.head = lane.completed;
        messages += signal_interval_;
        hungry_.push_back(lane_index);
    }
    outstanding_ -= messages;
    return messages;
}

u64 Workload::checked_offset(u32 lane_index, u32 message) const {
    return (u64{lane_index} * options_.depth + message % options_.depth) * options_.size;
}

void Workload::compare(u32 lane_index, u32 message) const {
    each_word(destination_.bytes.subspan(checked_offset(lane_index, message), options_.size),
              [&](u64 at, const u8* word, u64 length) {
                  if (std::memcmp(word, bytes_of(payload_word(lane_index, message, at)).data(), length) != 0) {
                      throw std::runtime_error{fmt::format("message {} has a wrong byte near offset {}", message, at)};
                  }
              });
}

}  // namespace pvroce::harness

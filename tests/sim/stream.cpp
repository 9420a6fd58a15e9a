#include "tests/sim/stream.hpp"

namespace pvroce::sim {
namespace {

void require(bool condition, const char* problem) {
    if (!condition) throw std::runtime_error{problem};
}

void require_success(const abi::Cqe& entry) {
    if (entry.status != PVRDMA_WC_SUCCESS)
        throw std::runtime_error{
            fmt::format("a request failed with status {}: {}", entry.status, causes.at(entry.vendor_err).name)};
}

bool is_atomic(u32 opcode) {
    return opcode == PVRDMA_WR_ATOMIC_CMP_AND_SWP || opcode == PVRDMA_WR_ATOMIC_FETCH_AND_ADD;
}
bool has_immediate(u32 opcode) { return opcode == PVRDMA_WR_SEND_WITH_IMM || opcode == PVRDMA_WR_RDMA_WRITE_WITH_IMM; }
bool takes_receive(u32 opcode) { return opcode == PVRDMA_WR_SEND || has_immediate(opcode); }

void fill(End& end, u32 offset, u32 size, u64 seed) {
    for (u32 at = 0; at < size; at += sizeof seed) {
        seed = seed * 6364136223846793005 + 1442695040888963407;
        std::memcpy(&end.model[offset + at], &seed, std::min<u32>(sizeof seed, size - at));
    }
    std::memcpy(&end.buffer.bytes[offset], &end.model[offset], size);
}

}  // namespace

End::End(apps::VirtualNode& owner)
    : node{owner},
      send_cq{node.driver.make_cq(4 * slots)},
      recv_cq{node.driver.make_cq(4 * slots)},
      qp{node.driver.make_qp(send_cq, recv_cq, {.depth = slots, .sges = 2})},
      buffer{node.driver.make_buffer(2 * stream_bytes, apps::all_access, 0, true)},
      model(2 * stream_bytes) {}

void End::check(u32 offset, u32 size) const {
    require(std::memcmp(&buffer.bytes[offset], &model[offset], size) == 0, "a wrong byte");
}

void Stream::begin(u32 requests, u32 path_mtu) {
    unposted_ = requests;
    path_mtu_ = path_mtu;
    next_id_ = 0;
}

u32 Stream::choose_size(Random& random) const {
    const u64 kind = random() % 16;
    if (kind == 0) return random() % slot_size;
    if (kind < 8) return random() % 9000;
    const u32 edge = random() % 4 * path_mtu_ + random() % 3;
    return std::max(edge, 1U) - 1;
}

void Stream::post(Random& random) {
    // One slot stays free, because a READ may be of the slot before its own.
    if (unposted_ == 0 || sends_.size() == slots - 1) return;
    constexpr std::array opcodes{
        PVRDMA_WR_SEND,      PVRDMA_WR_SEND_WITH_IMM, PVRDMA_WR_RDMA_WRITE,           PVRDMA_WR_RDMA_WRITE_WITH_IMM,
        PVRDMA_WR_RDMA_READ, PVRDMA_WR_RDMA_READ,     PVRDMA_WR_ATOMIC_FETCH_AND_ADD, PVRDMA_WR_ATOMIC_CMP_AND_SWP};
    const u64 id = next_id_++;
    const u32 place = base_ + id % slots * slot_size;
    const bool must_signal = --unposted_ == 0 || sends_.size() == slots - 2;
    Request request{
        id, opcodes[random() % opcodes.size()], place, place, choose_size(random), must_signal || random() % 3 != 0};
    abi::SendWqe wqe{};
    if (is_atomic(request.opcode)) {
        request.size = sizeof(u64);
        wqe = model_atomic(request, random);
    } else {
        const bool reads = request.opcode == PVRDMA_WR_RDMA_READ;
        if (reads && random() % 2 == 0) {
            // It has to see what the request before it wrote.
            request.remote = base_ + (id + slots - 1) % slots * slot_size;
        } else {
            fill(reads ? to_ : from_, place, request.size, random());
        }
        std::copy_n(reads ? &to_.model[request.remote] : &from_.model[place], request.size,
                    &(reads ? from_ : to_).model[place]);
        wqe.wr.rdma = {to_.buffer.address(request.remote), raw(to_.buffer.key), {}};
    }
    wqe.wr_id = id;
    wqe.opcode = request.opcode;
    wqe.ex.imm_data = static_cast<u32>(id);
    wqe.send_flags =
        (request.signaled ? abi::send_flag::signaled : 0) | (random() % 8 == 0 ? abi::send_flag::fence : 0);
    const u32 cut = random() % (request.size + 1);
    apps::enqueue(from_.qp.sq, wqe,
                  std::array{from_.buffer.sge(place, cut), from_.buffer.sge(place + cut, request.size - cut)});
    from_.node.driver.ring_send(from_.qp);
    sends_.push_back(request);
    if (takes_receive(request.opcode)) unposted_receives_.push_back(request);
}

abi::SendWqe Stream::model_atomic(const Request& request, Random& random) {
    const u32 word = base_ + slots * slot_size;
    const auto original = load<u64>(&to_.model[word]);
    const u64 operand = random();
    const bool swaps = request.opcode == PVRDMA_WR_ATOMIC_CMP_AND_SWP;
    const bool matches = random() % 4 != 0;
    store(&from_.model[request.local], original);
    store(&to_.model[word], !swaps ? original + operand : matches ? operand : original);
    abi::SendWqe wqe{};
    wqe.wr.atomic = {to_.buffer.address(word),
                     !swaps    ? operand
                     : matches ? original
                               : ~original,
                     operand, raw(to_.buffer.key), 0};
    return wqe;
}

void Stream::post_receives() {
    for (const Request& request : std::exchange(unposted_receives_, {})) {
        apps::enqueue(to_.qp.rq, abi::RecvWqe{request.id}, std::array{to_.buffer.sge(request.remote, slot_size)});
        to_.node.driver.ring_recv(to_.qp);
        receives_.push_back(request);
    }
}

void Stream::check_completions() {
    while (const auto entry = to_.recv_cq.poll()) check_receive(*entry);
    while (const auto entry = from_.send_cq.poll()) check_send(*entry);
}

void Stream::check_receive(const abi::Cqe& entry) {
    require_success(entry);
    require(!receives_.empty() && entry.wr_id == receives_.front().id, "a doubled or misordered receive");
    const Request request = receives_.front();
    receives_.pop_front();
    const bool got_immediate = (entry.wc_flags & PVRDMA_WC_WITH_IMM) != 0;
    require(entry.byte_len == request.size && got_immediate == has_immediate(request.opcode) &&
                (!got_immediate || entry.imm_data == request.id),
            "a receive of the wrong message");
    to_.check(request.remote, request.size);
}

void Stream::check_send(const abi::Cqe& entry) {
    require_success(entry);
    for (bool signaled = false; !signaled; sends_.pop_front()) {
        require(!sends_.empty(), "a doubled completion");
        const Request& request = sends_.front();
        signaled = request.signaled;
        require(!signaled || entry.wr_id == request.id, "a lost or misordered completion");
        const auto is_pending = [&request](const auto& receives) {
            return !receives.empty() && receives.front().id <= request.id;
        };
        require(!is_pending(receives_) && !is_pending(unposted_receives_), "a send completed before its receive");
        from_.check(request.local, request.size);
        to_.check(request.remote, request.size);
    }
}

}  // namespace pvroce::sim

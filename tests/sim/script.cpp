#include "tests/sim/script.hpp"

namespace pvroce::sim {
namespace {

using queue::RegionKind;

constexpr u32 most_requests = 24;
// At the smallest MTU, more than a window, and more than two pieces of a READ.
constexpr u32 longest_message = 72'000;

void aim(Request& request, const abi::Sge& remote) { request.wqe.wr.rdma = {remote.addr, remote.lkey, {}}; }
Key with_next_tag(Key key) { return Key{(raw(key) & ~0xffU) | ((raw(key) + 1) & 0xff)}; }

}  // namespace

Script::Script(Stream& stream, Stream& back, Random& random, Record& record, bool has_error)
    : stream_{stream},
      back_{back},
      sender_{stream.from.node},
      receiver_{stream.to.node},
      random_{random},
      record_{record},
      remaining_{random() % most_requests + (has_error ? 1 : 0)},
      is_short_{chance(3)} {
    // A library is most likely to have the send queue at the first request.
    if (has_error) error_at_ = chance(4) ? remaining_ - 1 : random() % remaining_;
    const Bytes room = receiver_.allocate(2 * sizeof(u64));
    word_ = test::sge_of(room.subspan((0 - reinterpret_cast<u64>(room.data())) % sizeof(u64), sizeof(u64)), {});
    word_value_ = load<u64>(bytes_at(word_).data());
}

void Script::step() {
    if (remaining_ == 0) return;
    if (error_at_ == --remaining_) {
        // What follows a failed request may or may not have been carried out.
        if (sender_.mode.is_comparable) remaining_ = 0;
        return post_error();
    }
    if (stream_.is_reliable() && !is_short_) {
        if (chance(5) && !sender_.mode.is_comparable) return post_with_lease(Revocation::afterwards);
        if (chance(5)) return post(make_atomic());
    }
    const u32 opcode = choose_opcode();
    const RequestPointer request = make_transfer(opcode, choose_size(opcode));
    if (opcode == PVRDMA_WR_RDMA_READ && last_write_ && chance(2)) {
        // It has to see what an earlier request wrote.
        request->payload = last_write_->payload;
        request->local = request->destination = sender_.allocate_sges(static_cast<u32>(request->payload.size()));
        aim(*request, last_write_->destination[0]);
    }
    if (request->is_write() && stream_.conditions.doomed == nullptr) last_write_ = request;
    post(request);
}

u32 Script::choose_opcode() {
    constexpr std::array opcodes{PVRDMA_WR_SEND,       PVRDMA_WR_SEND_WITH_IMM,
                                 PVRDMA_WR_RDMA_WRITE, PVRDMA_WR_RDMA_WRITE_WITH_IMM,
                                 PVRDMA_WR_RDMA_READ,  PVRDMA_WR_RDMA_READ};
    const abi::QpType type = stream_.conditions.type;
    if (is_short_ && type != abi::QpType::ud) return chance(2) ? PVRDMA_WR_SEND : PVRDMA_WR_RDMA_WRITE;
    return opcodes[random_() % (type == abi::QpType::ud ? 2 : type == abi::QpType::uc ? 4 : opcodes.size())];
}

u32 Script::choose_size(u32 opcode) {
    const bool is_send = opcode == PVRDMA_WR_SEND || opcode == PVRDMA_WR_SEND_WITH_IMM;
    const u32 longest = stream_.conditions.type == abi::QpType::ud           ? wire::largest_path_mtu
                        : is_send && stream_.has_anonymous_receives()        ? Stream::longest_anonymous
                        : sender_.is_half_full() || receiver_.is_half_full() ? Stream::longest_anonymous
                                                                             : longest_message;
    if (is_short_) return chance(2) ? 64 : random_() % 300;
    const u64 kind = random_() % 16;
    const u32 edge = std::max<u32>(random_() % 4 * stream_.conditions.path_mtu + random_() % 12, 1) - 1;
    return std::min<u32>(longest, kind == 0 ? random_() % longest_message : kind < 8 ? random_() % 9000 : edge);
}

RequestPointer Script::plain(const abi::SendWqe& wqe) {
    auto request = std::make_shared<Request>(Request{wqe});
    request->wqe.send_flags |= abi::send_flag::signaled;
    return request;
}

RequestPointer Script::make_transfer(u32 opcode, u32 size) {
    RequestPointer request = plain({.opcode = opcode});
    request->local = sender_.allocate_sges(size);
    request->payload = gather(request->local, 0, size);
    if (request->is_write() || opcode == PVRDMA_WR_RDMA_READ) {
        const Bytes bytes = receiver_.allocate(size);
        const abi::Sge remote = test::sge_of(bytes, receiver_.any_mr().key);
        aim(*request, remote);
        request->destination = request->is_write() ? Sges{remote} : request->local;
        if (!request->is_write()) request->payload = gather({remote}, 0, size);
    }
    request->is_inline = opcode != PVRDMA_WR_RDMA_READ && size <= test::Program::max_inline && chance(3);
    record_.counts["inline"] += request->is_inline ? 1 : 0;
    return request;
}

RequestPointer Script::make_atomic() {
    const bool swaps = chance(2);
    const bool matches = !chance(4);
    const u64 operand = random_();
    const u64 original = std::exchange(word_value_, !swaps ? word_value_ + operand : matches ? operand : word_value_);
    RequestPointer request = plain({.opcode = swaps ? PVRDMA_WR_ATOMIC_CMP_AND_SWP : PVRDMA_WR_ATOMIC_FETCH_AND_ADD});
    request->wqe.wr.atomic = {word_.addr,
                              !swaps    ? operand
                              : matches ? original
                                        : ~original,
                              operand, raw(receiver_.any_mr().key), 0};
    request->local = request->destination = sender_.allocate_sges(sizeof(u64));
    request->payload.resize(sizeof(u64));
    store(request->payload.data(), original);
    return request;
}

void Script::check_atomics() {
    stream_.conditions.doomed != nullptr ? receiver_.expect_anything({word_})
                                         : receiver_.expect({word_}, 0, bytes_of(word_value_));
}

void Script::post(const RequestPointer& request) {
    if (!request->then && remaining_ != 0 && chance(3)) request->wqe.send_flags &= ~abi::send_flag::signaled;
    if (!is_short_ && chance(8)) request->wqe.send_flags |= abi::send_flag::fence;
    if (chance(4)) request->wqe.send_flags |= abi::send_flag::solicited;
    request->may_not_land |= is_blocked_;
    stream_.post(request);
}

abi::SendWqe Script::binding(const Lease& lease, Key mr, ConstBytes bytes) {
    abi::SendWqe wqe{.opcode = PVRDMA_WR_BIND_MW};
    store(writable_bytes_of(wqe.wr).data(),
          abi::WindowBinding{reinterpret_cast<u64>(bytes.data()), bytes.size(), lease.region.key, lease.key, mr,
                             abi::access::remote, lease.kind == RegionKind::window_type1 ? 1U : 2U});
    return wqe;
}

void Script::post_with_lease(Revocation revocation) {
    constexpr std::array<std::string_view, 4> names{"deregistrations", "fast registrations", "windows", "windows"};
    const u32 opcode = chance(2) ? PVRDMA_WR_RDMA_READ : PVRDMA_WR_RDMA_WRITE;
    const RequestPointer request = make_transfer(opcode, std::max(choose_size(opcode), 1U));
    const Bytes bytes{std::bit_cast<u8*>(request->wqe.wr.rdma.remote_addr), request->payload.size()};
    test::Program& owner = receiver_.program;
    // Only a plain MR can be revoked while the poster's library is stopped.
    const bool aims_at_library = revocation == Revocation::under_traffic && races_with_library() && chance(2);
    Lease lease{aims_at_library ? RegionKind::normal : static_cast<RegionKind>(random_() % names.size())};
    ++record_.counts[names.at(raw(lease.kind))];
    if (lease.kind == RegionKind::normal) {
        lease.region = owner.register_mr(bytes, static_cast<test::Reach>(random_() % 4));
        lease.key = lease.region.key;
        return use_lease(lease, request, revocation);
    }
    lease.region = owner.make_region(lease.kind);
    lease.key = with_next_tag(lease.region.key);
    const RequestPointer mpt = plain(lease.kind == RegionKind::fast ? owner.fast_registration(lease.key, bytes)
                                                                    : binding(lease, receiver_.any_mr().key, bytes));
    mpt->then = [=, this] { use_lease(lease, request, revocation); };
    back_.post(mpt);
}

void Script::use_lease(const Lease& lease, const RequestPointer& request, Revocation revocation) {
    request->wqe.wr.rdma.rkey = raw(lease.key);
    if (revocation == Revocation::under_traffic) {
        stream_.conditions.doomed = &stream_;
        request->statuses.push_back(PVRDMA_WC_REM_ACCESS_ERR);
        // The poster's library is stopped between its checks and its copy, if it gets that far.
        std::function<void()>& revocation_step = sender_.library.at_next_stop;
        revocation_step = [=, this] {
            // A WRITE that is cut short stays as it is, and fails. A READ's responses may still be on their way.
            revoke(lease, [request, this] {
                if (!request->is_write()) return;
                receiver_.expect_some(request->destination, request->payload);
                if (gather(request->destination, 0, request->payload.size()) != request->payload)
                    request->statuses = {PVRDMA_WC_REM_ACCESS_ERR};
                request->may_not_land = true;
            });
        };
        // Any other key is revoked by a request, which a stopped program cannot post if it is its own peer.
        const std::function<void()> afterwards =
            lease.kind == RegionKind::normal ? nullptr : std::exchange(revocation_step, {});
        post(request);
        if (afterwards) return afterwards();
        if (revocation_step) return std::exchange(revocation_step, {})();
        ++record_.counts["revocations under a stopped poster"];
        return;
    }
    // The request comes to own this function, which therefore must not own the request.
    const auto then = [revocation, size = static_cast<u32>(request->payload.size()), remote = request->wqe.wr.rdma,
                       this] {
        if (revocation != Revocation::then_used_again) return;
        const RequestPointer stale = make_transfer(PVRDMA_WR_RDMA_WRITE, size);
        stale->wqe.wr.rdma = remote;
        stale->statuses = {PVRDMA_WC_REM_ACCESS_ERR};
        // Signaled, because it may be the last.
        stale->then = [] {};
        stream_.conditions.doomed = &stream_;
        is_blocked_ = true;
        post(stale);
    };
    if ((lease.kind != RegionKind::fast && lease.kind != RegionKind::window_type2) || chance(2)) {
        request->then = [=, this] { revoke(lease, then); };
        return post(request);
    }
    // As storage protocols do. The fence keeps it behind a READ.
    const RequestPointer invalidation = make_transfer(PVRDMA_WR_SEND_WITH_INV, random_() % 100);
    invalidation->wqe.ex.invalidate_rkey = raw(lease.key);
    invalidation->wqe.send_flags |= abi::send_flag::fence;
    invalidation->then = then;
    ++record_.counts["remote invalidations"];
    post(request);
    post(invalidation);
}

void Script::revoke(const Lease& lease, const std::function<void()>& then) {
    if (lease.kind == RegionKind::normal) {
        // A turn first, so that under traffic it comes part of the way through.
        receiver_.program.adapter.cores().run_on(random_() % receiver_.program.adapter.cores().count(), [] {});
        harness::or_throw(receiver_.program.client.regions.destroy_mr(lease.region.handle));
        return then();
    }
    const RequestPointer revocation =
        lease.kind == RegionKind::window_type1
            ? plain(binding({lease.kind, lease.region, with_next_tag(lease.key)}, {}, {}))
            : plain({.opcode = PVRDMA_WR_LOCAL_INV, .ex = {.invalidate_rkey = raw(lease.key)}});
    revocation->then = then;
    back_.post(revocation);
}

bool Script::races_with_library() const {
    return stream_.is_reliable() && sender_.mode.path >= Path::library && !sender_.mode.is_comparable;
}

void Script::post_error() {
    if (races_with_library() && chance(2)) return post_with_lease(Revocation::under_traffic);
    const u64 kind = random_() % (stream_.is_reliable() && !sender_.mode.is_comparable ? 8 : 6);
    if (kind >= 6) return post_with_lease(kind == 6 ? Revocation::then_used_again : Revocation::under_traffic);
    stream_.conditions.doomed = &stream_;
    post(kind >= 4 && stream_.to.srq == nullptr                    ? with_bad_receive()
         : kind >= 2 && stream_.conditions.type != abi::QpType::ud ? with_bad_remote_memory()
                                                                   : with_bad_local_memory());
}

// A bad key, or a copy that fails.
RequestPointer Script::with_bad_local_memory() {
    const u32 opcode = choose_opcode();
    const u32 size = 1 + choose_size(opcode) % wire::largest_path_mtu;
    RequestPointer request = make_transfer(opcode, size);
    request->is_inline = false;
    request->statuses = {PVRDMA_WC_LOC_PROT_ERR};
    if (chance(4)) {
        for (abi::Sge& sge : request->local) sge.lkey ^= 1;
        request->may_not_land = true;
    } else {
        request->local = {sender_.broken_sge(size, opcode == PVRDMA_WR_RDMA_READ)};
        ++record_.counts["failed copies"];
        // What comes before the hole is zeros.
        std::ranges::fill(request->payload, 0);
    }
    return request;
}

RequestPointer Script::with_bad_remote_memory() {
    const u32 opcode = stream_.is_reliable() && chance(3) ? PVRDMA_WR_RDMA_READ
                       : chance(2)                        ? PVRDMA_WR_RDMA_WRITE
                                                          : PVRDMA_WR_RDMA_WRITE_WITH_IMM;
    const u32 size = 1 + choose_size(opcode) % test::ProgramMemory::edge_bytes;
    RequestPointer request = make_transfer(opcode, size);
    const bool has_bad_key = chance(3);
    if (has_bad_key) {
        request->wqe.wr.rdma.rkey ^= 1;
        request->may_not_land = true;
        // Only its last packet says that a WRITE has immediate data.
        if (size <= stream_.conditions.path_mtu) request->receive_status = PVRDMA_WC_LOC_ACCESS_ERR;
    } else {
        const abi::Sge broken = receiver_.broken_sge(size, request->is_write());
        aim(*request, broken);
        ++record_.counts["failed copies"];
        if (!request->is_write()) std::ranges::fill(request->payload, 0);
    }
    if (!stream_.is_reliable()) return request;
    request->statuses = {has_bad_key ? PVRDMA_WC_REM_ACCESS_ERR : PVRDMA_WC_REM_OP_ERR};
    // Later requests are carried out while a READ is still being answered.
    is_blocked_ = has_bad_key || request->is_write();
    return request;
}

RequestPointer Script::with_bad_receive() {
    const u32 size = 1 + choose_size(PVRDMA_WR_SEND) % wire::largest_path_mtu;
    RequestPointer request = make_transfer(PVRDMA_WR_SEND, size);
    if (!stream_.is_reliable()) {
        // After a loss, any message may land in it.
        abi::Sge broken = receiver_.broken_sge(1, true);
        broken.length = abi::grh_size + Stream::longest_anonymous;
        request->bad_receive = {broken};
        request->receive_status = PVRDMA_WC_LOC_PROT_ERR;
        return request;
    }
    const bool is_too_short = chance(3);
    request->bad_receive = is_too_short ? receiver_.allocate_sges(size - 1) : Sges{receiver_.broken_sge(size, true)};
    request->receive_status = is_too_short ? PVRDMA_WC_LOC_LEN_ERR : PVRDMA_WC_LOC_PROT_ERR;
    request->statuses = {is_too_short ? PVRDMA_WC_REM_INV_REQ_ERR : PVRDMA_WC_REM_OP_ERR};
    record_.counts["failed copies"] += is_too_short ? 0 : 1;
    is_blocked_ = true;
    return request;
}

}  // namespace pvroce::sim

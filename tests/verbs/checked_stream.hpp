// One end of an RC connection on which both ends WRITE, READ and SEND, and check every successful completion.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <random>

#include "tests/programs/channel.hpp"

namespace checked {

using namespace verbs;

// What one end tells the other through memory that the device never touches.
struct Progress {
    std::atomic<uint64_t> turns;
    // Steps whose requests have all succeeded.
    std::atomic<uint64_t> sent;
    // One more than the last step whose WRITE has succeeded.
    std::atomic<uint64_t> written;
};

// A stream is a series of steps, which both ends work out from a seed. Each step uses up one receive.
struct Step {
    enum Kind : uint8_t { send, write_with_immediate, write_then_send, read_then_send, kinds };
    // Every payload is a part of one table.
    struct Part {
        uint32_t offset;
        uint32_t length;
    };

    static constexpr uint32_t table_size = 256 << 10;
    static constexpr uint32_t largest_small = 8 << 10;
    static constexpr uint32_t largest = 96 << 10;

    Step(uint32_t seed, uint64_t number) {
        std::minstd_rand random{static_cast<uint32_t>(((uint64_t{seed} << 32) + number) * 0x9e3779b97f4a7c15 >> 33)};
        const auto part = [&random] {
            const uint32_t longest = std::array{64U, 64U, largest_small, largest}[random() % 4];
            return Part{static_cast<uint32_t>(random() % (table_size - largest)),
                        static_cast<uint32_t>(1 + random() % longest)};
        };
        kind = static_cast<Kind>(random() % kinds);
        one_sided = part();
        message = part();
    }

    Kind kind;
    Part one_sided{};
    Part message{};
};

enum class Withdrawal : uint8_t { deregister, destroy, fail };

class Stream {
public:
    // The steps in flight, and the receives that are posted.
    static constexpr uint32_t depth = 8;

    // The ends have one seed and different sides. `progress` is by side.
    Stream(ibv_pd* pd, const Channel& channel, uint32_t seed, uint32_t side, std::span<Progress, 2> progress)
        : own_seed_{2 * seed + side},
          peer_seed_{2 * seed + 1 - side},
          own_{progress[side]},
          peer_{progress[1 - side]},
          cq_{own(ibv_create_cq(pd->context, 4 * depth, nullptr, nullptr, 0), ibv_destroy_cq)} {
        require(memory_ != MAP_FAILED, "there is no memory");
        std::ranges::copy(table(), memory_);
        mr_ = own(ibv_reg_mr(pd, memory_, memory_size, all_access), ibv_dereg_mr);
        ibv_qp_init_attr shape{nullptr, cq_.get(), cq_.get(), nullptr, {2 * depth, depth, 1, 1, 0}, IBV_QPT_RC, 0};
        qp_ = own(ibv_create_qp(pd, &shape), ibv_destroy_qp);
        ibv_gid gid{};
        require(ibv_query_gid(pd->context, 1, 0, &gid) == 0, "there is no GID");
        remote_ = channel.trade(Identity{gid, reinterpret_cast<uintptr_t>(memory_), mr_->rkey, qp_->qp_num, {}});
        bring_up(qp_.get(), address(remote_.gid, 0), remote_.qpn, IBV_MTU_4096, 20);
        for (uint64_t number = 0; number < depth; ++number) post_receive(number);
        channel.meet();
    }

    static const Data& table() {
        static const Data bytes = pattern(Step::table_size, 1);
        return bytes;
    }

    // Posts what there is room for, and checks what has completed.
    void turn() {
        while (is_open() && posted_ < limit && posted_ < own_.sent + depth) post_step(posted_++);
        std::array<ibv_wc, depth> completions{};
        const int count = ibv_poll_cq(cq_.get(), depth, completions.data());
        require(count >= 0 || !trusts_peer, "ibv_poll_cq failed");
        for (int i = 0; i < count; ++i) take(completions[i]);
        if (count <= 0) sched_yield();
        ++own_.turns;
    }

    // Takes the memory back from the device, and fills it with a canary. Completions that come later are checked
    // against what it held when the call returned.
    void withdraw(Withdrawal how) {
        ibv_qp_attr failed{IBV_QPS_ERR};
        const int error = how == Withdrawal::deregister ? ibv_dereg_mr(mr_.release())
                          : how == Withdrawal::destroy  ? ibv_destroy_qp(qp_.release())
                                                        : ibv_modify_qp(qp_.get(), &failed, IBV_QP_STATE);
        require(error == 0, "the memory could not be withdrawn");
        kept_.assign(memory_, memory_ + memory_size);
        std::memset(memory_, canary, memory_size);
    }

    void check_canary() const {
        require(memory_[0] == canary && std::memcmp(memory_, memory_ + 1, memory_size - 1) == 0,
                "a write landed after the memory was withdrawn");
    }

    // What has succeeded at the peer, which must have finished, has to have arrived here.
    void check_peers_successes() {
        // Destroying a QP may discard its completions.
        while (qp_ && received_ < peer_.sent) turn();
        const uint64_t written = peer_.written;
        if (written != 0 && peer_.sent + depth < written + write_slots)
            compare(write_slot(written - 1), Step{peer_seed_, written - 1}.one_sided, "the peer's last WRITE");
    }

    [[nodiscard]] uint64_t sent() const { return own_.sent; }
    [[nodiscard]] uint64_t received() const { return received_; }
    [[nodiscard]] bool is_withdrawn() const { return !kept_.empty(); }

    // No step beyond this is posted.
    uint64_t limit = UINT64_MAX;
    // A failed completion is an error until this is true.
    const std::atomic<bool>* may_fail = nullptr;
    // Nothing is checked of a peer that corrupts its own messages.
    bool trusts_peer = true;

private:
    enum Role : uint8_t { receive, first_request, last_request, roles };

    static constexpr uint8_t canary = 0xc5;
    // A WRITE can land before its step has a receive, so there are more of these than receives.
    static constexpr uint32_t write_slots = 2 * depth;
    static constexpr size_t memory_size = Step::table_size + (2 * depth + write_slots) * Step::largest;

    static size_t receive_slot(uint64_t number) { return Step::table_size + number % depth * Step::largest; }
    static size_t read_slot(uint64_t number) { return receive_slot(number) + depth * Step::largest; }
    static size_t write_slot(uint64_t number) {
        return Step::table_size + (2 * depth + number % write_slots) * Step::largest;
    }

    [[nodiscard]] bool is_open() const { return !is_withdrawn() && !has_failed_; }

    void post_receive(uint64_t number) const {
        expect(qp_.get(), {sge(*mr_, receive_slot(number), Step::largest)}, number * roles + receive);
    }

    void post_step(uint64_t number) const {
        const Step step{own_seed_, number};
        const auto add = [&](Role role, ibv_wr_opcode opcode, size_t local, size_t remote, uint32_t length) {
            ibv_send_wr wr = request(opcode, remote_.address + remote, remote_.rkey);
            wr.wr_id = number * roles + role;
            wr.imm_data = static_cast<uint32_t>(number);
            post(qp_.get(), wr, {sge(*mr_, local, length)});
        };
        const auto [offset, length] = step.one_sided;
        if (step.kind == Step::write_with_immediate)
            return add(last_request, IBV_WR_RDMA_WRITE_WITH_IMM, offset, write_slot(number), length);
        if (step.kind == Step::write_then_send)
            add(first_request, IBV_WR_RDMA_WRITE, offset, write_slot(number), length);
        if (step.kind == Step::read_then_send) add(first_request, IBV_WR_RDMA_READ, read_slot(number), offset, length);
        add(last_request, IBV_WR_SEND, step.message.offset, 0, step.message.length);
    }

    void compare(size_t slot, Step::Part part, const char* what) const {
        const uint8_t* const bytes = is_withdrawn() ? kept_.data() : memory_;
        if (trusts_peer && std::memcmp(bytes + slot, &table()[part.offset], part.length) != 0)
            throw std::runtime_error{std::string{what} + " of " + std::to_string(part.length) + " has a wrong byte"};
    }

    void take(const ibv_wc& completion) {
        if (completion.status != IBV_WC_SUCCESS) {
            require(!trusts_peer || (may_fail != nullptr && *may_fail), ibv_wc_status_str(completion.status));
            has_failed_ = true;
            return;
        }
        const uint64_t number = completion.wr_id / roles;
        if (completion.wr_id % roles == receive) return take_message(completion, number);
        require(number == own_.sent, "a request succeeded out of order");
        const Step step{own_seed_, number};
        const bool is_last = completion.wr_id % roles == last_request;
        if (step.kind == Step::read_then_send && !is_last) compare(read_slot(number), step.one_sided, "a READ");
        if (step.kind == (is_last ? Step::write_with_immediate : Step::write_then_send)) own_.written = number + 1;
        if (is_last) ++own_.sent;
    }

    void take_message(const ibv_wc& completion, uint64_t number) {
        require(number == received_++, "a receive succeeded out of order");
        const Step step{peer_seed_, number};
        const bool is_write = step.kind == Step::write_with_immediate;
        const bool is_as_sent = completion.opcode == (is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV) &&
                                completion.byte_len == (is_write ? step.one_sided : step.message).length &&
                                (!is_write || completion.imm_data == static_cast<uint32_t>(number));
        require(is_as_sent || !trusts_peer, "a receive has the wrong opcode, length or immediate data");
        if (is_write || step.kind == Step::write_then_send) compare(write_slot(number), step.one_sided, "a WRITE");
        if (!is_write) compare(receive_slot(number), step.message, "a SEND");
        if (is_open()) post_receive(number + depth);
    }

    uint32_t own_seed_;
    uint32_t peer_seed_;
    Progress& own_;
    const Progress& peer_;
    // Whole pages, so that map mode can move them all. They last as long as the process.
    uint8_t* memory_ =
        static_cast<uint8_t*>(mmap(nullptr, memory_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    Data kept_;
    Owned<ibv_cq> cq_;
    Owned<ibv_mr> mr_{nullptr, ibv_dereg_mr};
    Owned<ibv_qp> qp_{nullptr, ibv_destroy_qp};
    Identity remote_{};
    uint64_t posted_ = 0;
    uint64_t received_ = 0;
    bool has_failed_ = false;
};

}  // namespace checked

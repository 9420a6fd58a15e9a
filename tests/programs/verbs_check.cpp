// Runs every opcode between two processes, on any RoCE device, and compares every byte of both buffers after each.
// Usage: verbs-check TYPES GID_INDEX PORT [SERVER], where TYPES lists any of rc, uc, ud, atomic-write and flush.
// The last two are RC QPs with opcodes that not every device has: ATOMIC WRITE alone, and that with FLUSH.
#include <algorithm>
#include <iostream>
#include <random>
#include <utility>

#include "tests/programs/channel.hpp"

namespace {

using namespace verbs;

constexpr size_t buffer_size = 200'000;
// Neither end of the MR is aligned, and bytes around it are watched too.
constexpr size_t margin = 1003;
constexpr size_t grh_size = 40;
constexpr uint32_t most_sges = 5;

struct Piece {
    size_t offset;
    size_t length;
};
using Pieces = std::vector<Piece>;

// Both sides draw the same random numbers, so each knows what the other holds.
class Checker {
public:
    Checker(const Channel& channel, bool is_client, ibv_qp_type type, std::string_view name, int gid_index)
        : channel_{channel},
          is_client_{is_client},
          type_{type},
          flushes_{name == "flush"},
          commits_{flushes_ || name == "atomic-write"} {
        ibv_qp_init_attr_ex shape{nullptr, cq_.get(), cq_.get(),           nullptr,  {4, 4, most_sges, most_sges, 0},
                                  type,    0,         IBV_QP_INIT_ATTR_PD, pd_.get()};
        // With no more than that, libibverbs calls ibv_create_qp(), which every provider has.
        if (commits_) {
            shape.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            shape.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_ATOMIC_WRITE | flush::send_op;
        }
        qp_ = own(ibv_create_qp_ex(context_.get(), &shape), ibv_destroy_qp);
        ibv_port_attr port{};
        Identity own_identity{{}, reinterpret_cast<uintptr_t>(mr_->addr), mr_->rkey, qp_->qp_num, {}};
        require(ibv_query_port(context_.get(), 1, &port) == 0 &&
                    ibv_query_gid(context_.get(), 1, gid_index, &own_identity.gid) == 0,
                "cannot query the port");
        own_identity.mtu = port.active_mtu;
        peer_ = channel_.trade(own_identity);
        const ibv_mtu mtu = std::min(peer_.mtu, port.active_mtu);
        mtu_ = size_t{128} << mtu;
        ibv_ah_attr route = address(peer_.gid, gid_index);
        ibv_qp_attr settings = usual_settings(route, peer_.qpn, mtu, 18);
        settings.qp_access_flags = access_;
        bring_up(qp_.get(), settings);
        if (type == IBV_QPT_UD) ah_ = own(ibv_create_ah(pd_.get(), &route), ibv_destroy_ah);
    }

    size_t run() {
        if (commits_) {
            for (int round = 0; round < 10; ++round) {
                for (const size_t size : {size_t{1}, mtu_ + 1, size_t{39'999}})
                    commit(size, round % 2 == 0 ? flush::range : flush::whole_mr);
            }
            return steps_;
        }
        std::vector<ibv_wr_opcode> opcodes{IBV_WR_SEND, IBV_WR_SEND_WITH_IMM};
        if (type_ != IBV_QPT_UD) opcodes.insert(opcodes.end(), {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM});
        if (type_ == IBV_QPT_RC) opcodes.push_back(IBV_WR_RDMA_READ);
        for (const ibv_wr_opcode opcode : opcodes) {
            for (const size_t size :
                 {size_t{0}, size_t{1}, size_t{7}, size_t{255}, mtu_ - 1, mtu_, mtu_ + 1, 3 * mtu_, size_t{39'999}}) {
                if (type_ != IBV_QPT_UD || size <= mtu_) transfer(opcode, size);
            }
        }
        if (type_ == IBV_QPT_RC) {
            atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, false);
            atomic(IBV_WR_ATOMIC_CMP_AND_SWP, true);
            atomic(IBV_WR_ATOMIC_CMP_AND_SWP, false);
        }
        return steps_;
    }

private:
    // Pieces of random lengths, out of order, that do not overlap.
    Pieces scatter(size_t size, size_t count) {
        Pieces pieces;
        const size_t lane = buffer_size / count;
        for (size_t i = 0; i < count && size != 0; ++i) {
            const size_t length = i + 1 == count ? size : 1 + random_() % size;
            pieces.push_back({(count - 1 - i) * lane + random_() % (lane - length + 1), length});
            size -= length;
        }
        return pieces;
    }

    [[nodiscard]] Sges sges(const Pieces& pieces) const {
        Sges all;
        for (const Piece& piece : pieces) all.push_back(sge(*mr_, piece.offset, piece.length));
        return all;
    }

    static void place(Data& memory, const Pieces& pieces, const Data& data) {
        for (auto from = data.begin(); const Piece& piece : pieces) {
            std::copy_n(from, piece.length, &memory[margin + piece.offset]);
            from += static_cast<ptrdiff_t>(piece.length);
        }
    }

    void preset(const Pieces& pieces, const Data& data) {
        place(memory_, pieces, data);
        place(model_, pieces, data);
    }

    ibv_wc complete(ibv_wc_opcode opcode) {
        const ibv_wc completion = await(cq_.get());
        check(completion.status == IBV_WC_SUCCESS, ibv_wc_status_str(completion.status));
        check(completion.opcode == opcode && completion.wr_id == steps_ && completion.qp_num == qp_->qp_num,
              "a wrong completion");
        return completion;
    }

    void transfer(ibv_wr_opcode opcode, size_t size) {
        const bool sends = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
        const bool immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        const bool reads = opcode == IBV_WR_RDMA_READ;
        const size_t header = type_ == IBV_QPT_UD ? grh_size : 0;
        const Pieces local = scatter(size, most_sges);
        const Pieces remote = scatter(size, sends ? most_sges - 1 : 1);
        const Data data = pattern(size, static_cast<uint32_t>(++steps_));
        const auto immediate_data = static_cast<uint32_t>(random_());
        if (is_client_ != reads) {
            preset(is_client_ ? local : remote, data);
        } else {
            place(model_, is_client_ ? local : remote, data);
        }

        if (!is_client_ && (sends || immediate)) {
            Sges targets = sends ? sges(remote) : Sges{};
            if (header != 0) targets.insert(targets.begin(), sge(*grh_mr_, 0, header));
            expect(qp_.get(), targets, steps_);
        }
        channel_.meet();
        if (is_client_) {
            ibv_send_wr wr = request(opcode, peer_.address + (remote.empty() ? 0 : remote[0].offset), peer_.rkey);
            if (type_ == IBV_QPT_UD) wr.wr.ud = {ah_.get(), peer_.qpn, qkey};
            wr.wr_id = steps_;
            wr.imm_data = immediate_data;
            post(qp_.get(), wr, sges(local));
            complete(sends ? IBV_WC_SEND : reads ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE);
        } else if (sends || immediate) {
            const ibv_wc completion = complete(sends ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
            check(completion.byte_len == header + size, "a wrong length");
            check(((completion.wc_flags & IBV_WC_WITH_IMM) != 0) == immediate &&
                      (!immediate || completion.imm_data == immediate_data),
                  "wrong immediate data");
        }
        compare();
    }

    void atomic(ibv_wr_opcode opcode, bool matches) {
        ++steps_;
        const uint64_t original = random_();
        const uint64_t operand = random_();
        const uint64_t target =
            ((is_client_ ? peer_.address : reinterpret_cast<uintptr_t>(mr_->addr)) + 5000) & ~uint64_t{7};
        const auto as_data = [](uint64_t value) {
            return Data{reinterpret_cast<uint8_t*>(&value), reinterpret_cast<uint8_t*>(&value + 1)};
        };
        const Pieces result{{random_() % 1000, 8}};
        const bool adds = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        if (!is_client_) {
            const Pieces word{{target - reinterpret_cast<uintptr_t>(mr_->addr), 8}};
            preset(word, as_data(original));
            place(model_, word, as_data(adds ? original + operand : matches ? operand : original));
        }
        channel_.meet();
        if (is_client_) {
            place(model_, result, as_data(original));
            ibv_send_wr wr = request(opcode);
            wr.wr_id = steps_;
            wr.wr.atomic = {target, adds ? operand : original + (matches ? 0 : 1), operand, peer_.rkey};
            post(qp_.get(), wr, sges(result));
            complete(adds ? IBV_WC_FETCH_ADD : IBV_WC_COMP_SWAP);
        }
        compare();
    }

    // As a log is committed: a WRITE of the record, a FLUSH of it, and an ATOMIC WRITE of the word that points to it.
    void commit(size_t size, uint8_t selectivity) {
        const uint64_t start = is_client_ ? peer_.address : reinterpret_cast<uintptr_t>(mr_->addr);
        const Piece word{((start + 8 + random_() % 1000) & ~uint64_t{7}) - start, 8};
        const Piece record{2000 + random_() % 1000, size};
        const Data data = pattern(size, static_cast<uint32_t>(++steps_));
        const Data pointer = pattern(word.length, static_cast<uint32_t>(random_()));
        if (is_client_) {
            preset({record}, data);
        } else {
            place(model_, {record}, data);
            place(model_, {word}, pointer);
        }
        channel_.meet();
        if (is_client_) {
            const int error = post_batch(qp_.get(), steps_, [&](ibv_qp_ex* qp) {
                ibv_wr_rdma_write(qp, peer_.rkey, start + record.offset);
                ibv_wr_set_sge(qp, mr_->lkey, sges({record})[0].addr, static_cast<uint32_t>(size));
                if (flushes_) wr_flush(qp, peer_.rkey, start + record.offset, size, flush::global, selectivity);
                ibv_wr_atomic_write(qp, peer_.rkey, start + word.offset, pointer.data());
            });
            check(error == 0, "ibv_wr_complete failed");
            for (const int opcode : {int{IBV_WC_RDMA_WRITE}, flush::completion, int{IBV_WC_ATOMIC_WRITE}}) {
                if (flushes_ || opcode != flush::completion) complete(static_cast<ibv_wc_opcode>(opcode));
            }
        }
        compare();
    }

    void compare() {
        channel_.meet();
        // Nothing tells the server when a UC WRITE has landed.
        for (int waits = 0; type_ == IBV_QPT_UC && memory_ != model_ && waits < 5000; ++waits) usleep(1000);
        if (memory_ != model_) {
            check(false, "a wrong byte at offset " +
                             std::to_string(std::ranges::mismatch(memory_, model_).in1 - memory_.begin()));
        }
        channel_.meet();
    }

    void check(bool condition, const std::string& what) const {
        require(condition, "step " + std::to_string(steps_) + ": " + what);
    }

    const Channel& channel_;
    bool is_client_;
    ibv_qp_type type_;
    bool flushes_;
    bool commits_;
    int access_ = all_access | (flushes_ ? flush::access_global : 0);
    Data memory_ = pattern(buffer_size + 2 * margin, is_client_ ? 1000 : 2000);
    Data model_ = memory_;
    Data grh_ = Data(grh_size);
    Owned<ibv_context> context_ = open_first_device();
    Owned<ibv_pd> pd_ = own(ibv_alloc_pd(context_.get()), ibv_dealloc_pd);
    Owned<ibv_mr> mr_ = own(ibv_reg_mr(pd_.get(), &memory_[margin], buffer_size, access_), ibv_dereg_mr);
    Owned<ibv_mr> grh_mr_ = own(ibv_reg_mr(pd_.get(), grh_.data(), grh_size, all_access), ibv_dereg_mr);
    Owned<ibv_cq> cq_ = own(ibv_create_cq(context_.get(), 16, nullptr, nullptr, 0), ibv_destroy_cq);
    Owned<ibv_qp> qp_{nullptr, ibv_destroy_qp};
    Owned<ibv_ah> ah_{nullptr, ibv_destroy_ah};
    Identity peer_{};
    size_t mtu_ = 0;
    size_t steps_ = 0;
    std::mt19937_64 random_{42};
};

}  // namespace

int main(int count, char** arguments) {
    try {
        require(count == 4 || count == 5, "usage: verbs-check TYPES GID_INDEX PORT [SERVER]");
        const Channel channel{arguments[4], arguments[3]};
        for (const auto& [name, type] : {std::pair{"rc", IBV_QPT_RC},
                                         {"uc", IBV_QPT_UC},
                                         {"ud", IBV_QPT_UD},
                                         {"atomic-write", IBV_QPT_RC},
                                         {"flush", IBV_QPT_RC}}) {
            if (std::strstr(arguments[1], name) == nullptr) continue;
            const size_t steps = Checker{channel, count == 5, type, name, std::stoi(arguments[2])}.run();
            std::cout << name << ": " << steps << " operations, every byte right\n";
        }
        return 0;
    } catch (const std::exception& error) {
        std::cerr << "verbs-check: " << error.what() << '\n';
        return 1;
    }
}

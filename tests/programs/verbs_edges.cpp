// Errors, flushes and SRQ events through whatever provider the first device has. usage: verbs-edges GID_INDEX
#include <poll.h>

#include "tests/programs/verbs.hpp"

namespace verbs {
namespace {

class Edges {
public:
    explicit Edges(int gid_index) : gid_index_{gid_index} {
        require(ibv_query_gid(context_.get(), 1, gid_index, &gid_) == 0, "there is no such GID");
    }

    // The request is refused when it is posted, or completes with an error though it is unsignaled.
    void unsupported_request() {
        const auto sender = make_qp();
        const auto receiver = make_qp();
        connect(sender.get(), receiver.get());
        ibv_send_wr bad = request(IBV_WR_LOCAL_INV);
        bad.send_flags = 0;
        ibv_send_wr* refused = nullptr;
        if (ibv_post_send(sender.get(), &bad, &refused) != 0) return require(refused == &bad, "bad_wr is wrong");
        for (const uint64_t id : {1, 2}) post_write(sender.get(), id, IBV_SEND_SIGNALED);
        const ibv_wc first = await(cq_.get());
        require(first.wr_id == 0 && first.status != IBV_WC_SUCCESS && first.status != IBV_WC_WR_FLUSH_ERR,
                "no error completion");
        expect_flushes(sender.get(), {1, 2});
    }

    void flush() {
        const auto sender = make_qp();
        const auto silent = make_qp();
        bring_up(sender.get(), address(gid_, gid_index_), silent->qp_num);
        post_write(sender.get(), 1, IBV_SEND_SIGNALED);
        post_write(sender.get(), 2, 0);
        expect(sender.get(), {}, 3);
        fail(sender.get());
        expect_flushes(sender.get(), {1, 2, 3});
        post_write(sender.get(), 4, 0);
        expect_flushes(sender.get(), {4});
        expect(sender.get(), {}, 5);
        expect_flushes(sender.get(), {5});
    }

    void shared_receives() {
        ibv_srq_init_attr shape{nullptr, {8, 1, 0}};
        const auto srq = own(ibv_create_srq(pd_.get(), &shape), ibv_destroy_srq);
        for (uint64_t id = 1; id <= 4; ++id) {
            ibv_recv_wr wr{id, nullptr, nullptr, 0};
            ibv_recv_wr* bad = nullptr;
            require(ibv_post_srq_recv(srq.get(), &wr, &bad) == 0, "ibv_post_srq_recv failed");
        }
        const auto doomed = make_qp(srq.get());
        const auto survivor = make_qp(srq.get());
        const auto sender = make_qp();
        connect(sender.get(), survivor.get());
        bring_up(doomed.get(), address(gid_, gid_index_), sender->qp_num);
        fail(doomed.get());
        expect_only(IBV_EVENT_QP_LAST_WQE_REACHED);
        ibv_srq_attr limit{0, 0, 3};
        require(ibv_modify_srq(srq.get(), &limit, IBV_SRQ_LIMIT) == 0, "ibv_modify_srq failed");
        for (uint64_t id = 1; id <= 4; ++id) {
            post(sender.get(), {.opcode = IBV_WR_SEND}, {});
            const ibv_wc received = await(cq_.get());
            require(received.status == IBV_WC_SUCCESS && received.wr_id == id, "an SRQ's receive was lost");
        }
        expect_only(IBV_EVENT_SRQ_LIMIT_REACHED);
    }

private:
    Owned<ibv_qp> make_qp(ibv_srq* srq = nullptr) const {
        ibv_qp_init_attr shape{nullptr, cq_.get(), cq_.get(), srq, {8, 8, 1, 1, 0}, IBV_QPT_RC, 0};
        return own(ibv_create_qp(pd_.get(), &shape), ibv_destroy_qp);
    }

    void connect(ibv_qp* one, ibv_qp* other) const {
        bring_up(one, address(gid_, gid_index_), other->qp_num);
        bring_up(other, address(gid_, gid_index_), one->qp_num);
    }

    static void post_write(ibv_qp* qp, uint64_t id, unsigned flags) {
        post(qp, {.wr_id = id, .opcode = IBV_WR_RDMA_WRITE, .send_flags = flags}, {});
    }

    static void fail(ibv_qp* qp) {
        ibv_qp_attr attributes{IBV_QPS_ERR};
        require(ibv_modify_qp(qp, &attributes, IBV_QP_STATE) == 0, "ibv_modify_qp failed");
    }

    void expect_flushes(const ibv_qp* qp, std::initializer_list<uint64_t> ids) const {
        for (const uint64_t id : ids) {
            const ibv_wc flushed = await(cq_.get());
            require(flushed.status == IBV_WC_WR_FLUSH_ERR && flushed.wr_id == id && flushed.qp_num == qp->qp_num,
                    "request " + std::to_string(id) + " was not flushed in its turn");
        }
        ibv_wc extra{};
        require(ibv_poll_cq(cq_.get(), 1, &extra) == 0, "a completion too many");
    }

    void expect_only(ibv_event_type type) const {
        pollfd events{context_->async_fd, POLLIN, 0};
        ibv_async_event event{};
        require(poll(&events, 1, 30'000) == 1 && ibv_get_async_event(context_.get(), &event) == 0, "no event came");
        ibv_ack_async_event(&event);
        require(event.event_type == type && poll(&events, 1, 100) == 0, "the wrong event, or one too many");
    }

    int gid_index_;
    ibv_gid gid_{};
    Owned<ibv_context> context_ = open_first_device();
    Owned<ibv_pd> pd_ = own(ibv_alloc_pd(context_.get()), ibv_dealloc_pd);
    Owned<ibv_cq> cq_ = own(ibv_create_cq(context_.get(), 64, nullptr, nullptr, 0), ibv_destroy_cq);
};

}  // namespace
}  // namespace verbs

int main(int count, char** arguments) {
    try {
        verbs::require(count == 2, "usage: verbs-edges GID_INDEX");
        verbs::Edges edges{std::stoi(arguments[1])};
        edges.unsupported_request();
        edges.flush();
        edges.shared_receives();
        std::puts("errors, flushes and SRQ events are right");
        return 0;
    } catch (const std::exception& error) {
        std::puts(error.what());
        return 1;
    }
}

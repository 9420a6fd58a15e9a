#include "apps/pvroce-9p/mount.hpp"

#include <poll.h>

#include "apps/pvroce-9p/messages.hpp"
#include "emu/base/unix_socket.hpp"

namespace pvroce::ninep {
namespace {

// Linux's client never retries, so a receive must await each request that it may have out. That is 32 by default.
constexpr u32 receive_count = 128;
constexpr u32 send_count = 16;
// A guest that was killed does not disconnect. So an idle mount posts a request this often, whose failure shows that.
constexpr int idle_milliseconds = 10'000;

}  // namespace

Mount::~Mount() {
    if (requests_.joinable()) hang_up();
}

Result<> Mount::accept() {
    rdma_conn_param terms{};
    Result<> outcome = prepare();
    if (outcome && rdma_accept(id_.get(), &terms) != 0) outcome = system_failure("rdma_accept");
    if (!outcome) {
        rdma_reject(id_.get(), nullptr, 0);
        return outcome;
    }
    requests_ = std::jthread{[this] { pass_requests(); }};
    replies_ = std::jthread{[this] { pass_replies(); }};
    return {};
}

Result<> Mount::prepare() {
    PVROCE_LET(jail, Jail::start(exported_));
    jail_.emplace(std::move(jail));
    PVROCE_LET(memory, Mapping::zeros(u64{receive_count + send_count} * largest_message));
    buffers_ = std::move(memory);
    ibv_qp_init_attr shape{.cap = {send_count, receive_count, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    if (rdma_create_qp(id_.get(), nullptr, &shape) != 0) return system_failure("rdma_create_qp");
    region_.reset(rdma_reg_msgs(id_.get(), buffers_.data(), buffers_.size()));
    if (!region_) return system_failure("ibv_reg_mr");
    for (u32 index = 0; index < receive_count; ++index) {
        if (!post_receive(index)) return system_failure("ibv_post_recv");
    }
    return {};
}

Bytes Mount::buffer(u64 index) const { return {buffers_.data() + index * largest_message, largest_message}; }

bool Mount::post_receive(u64 index) const {
    return rdma_post_recv(id_.get(), std::bit_cast<void*>(index), buffer(index).data(), largest_message,
                          region_.get()) == 0;
}

void Mount::pass_requests() const {
    std::vector<u8> scratch;
    for (ibv_wc done{}; rdma_get_recv_comp(id_.get(), &done) == 1 && done.status == IBV_WC_SUCCESS;) {
        const ConstBytes request =
            sanitize_request(buffer(done.wr_id).first(done.byte_len), exported_.folder, Jail::user(), scratch);
        if (request.empty() || !send_message(jail_->socket(), request) || !post_receive(done.wr_id)) break;
    }
    hang_up();
}

void Mount::pass_replies() const {
    for (u64 posted = 0;; ++posted) {
        ibv_wc done{};
        if (posted >= send_count && (rdma_get_send_comp(id_.get(), &done) != 1 || done.status != IBV_WC_SUCCESS)) break;
        pollfd diod{jail_->socket(), POLLIN, 0};
        if (TEMP_FAILURE_RETRY(poll(&diod, 1, idle_milliseconds)) == 0) {
            if (rdma_post_writev(id_.get(), nullptr, nullptr, 0, 0, 0, 0) != 0) break;
            continue;
        }
        const Bytes room = buffer(receive_count + posted % send_count);
        const std::size_t size = read_message(jail_->socket(), room).size();
        if (size == 0 || rdma_post_send(id_.get(), nullptr, room.data(), size, region_.get(), 0) != 0) break;
    }
    hang_up();
}

// Ends both threads: the first call flushes the QP's requests, and the second ends diod's stream.
void Mount::hang_up() const {
    rdma_disconnect(id_.get());
    shutdown(jail_->socket(), SHUT_RDWR);
}

}  // namespace pvroce::ninep

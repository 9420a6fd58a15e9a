// rdma_cm for host programs: the kernel's commands on one side, and CM MADs on the other. For the control thread.
#pragma once

#include <deque>
#include <random>

#include "emu/base/fail.hpp"
#include "emu/cm/id.hpp"
#include "emu/cm/mad_owners.hpp"

namespace pvroce::cm {

struct CmTiming {
    // A message is resent after this, then after twice as long each time, up to the longest wait.
    Duration first_wait = std::chrono::milliseconds{250};
    Duration longest_wait = std::chrono::milliseconds{4295};
    Duration timewait = std::chrono::seconds{1};
    // A request waits this long for a listener. Programs such as perftest listen just after they tell their peer to
    // connect, and count on a network being slower than they are.
    Duration listener_grace = std::chrono::milliseconds{200};
};

class ConnectionManager {
public:
    using Sender = std::function<void(const Path&, const wire::Mad&)>;
    using Reply = std::vector<u8>;

    ConnectionManager(EventLoop& loop, const Router& router, MadOwners& owners, Sender sender, CmTiming timing = {})
        : loop_{loop}, router_{router}, owners_{owners}, send_{std::move(sender)}, timing_{timing} {}

    // Also gives the descriptor that the program polls.
    Result<CmChannel*> open_channel(pid_t pid, const abi::Runs& runs, Fd& client_end);
    void close_channel(CmChannel& channel);
    Result<Reply> execute(CmChannel& channel, u32 code, ConstBytes command);
    std::optional<rdma_ucm_event_resp> fetch_event(CmChannel& channel, u64 number);
    Result<u32> migrate(CmChannel& to, u32 handle, u32 old_channel);

    void receive(const Path& back, const wire::Mad& mad);

    // Whether an id that the run has left behind waits for its DREP.
    [[nodiscard]] bool is_disconnecting(u32 run) const;
    [[nodiscard]] std::size_t id_count() const { return ids_.size(); }
    [[nodiscard]] std::size_t listener_count() const {
        return std::ranges::count(ports_, CmState::listening, [](const auto& entry) { return entry.second->state; });
    }

private:
    static constexpr u32 most_ids_in_a_channel = 32'768;
    // The Q_Key that every rdma_cm uses for datagrams.
    static constexpr u32 datagram_qkey = 0x01234567;

    // Ids and their events, in cm_ids.cpp.
    CmId& add_id(CmChannel& channel, u16 port_space);
    Result<CmId*> own_id(const CmChannel& channel, u32 handle);
    void destroy(CmId& id);
    void erase(CmId& id);
    static void post(CmId& id, CmEventType type, int status = 0, rdma_ucm_event_resp body = {});

    // Addresses and ports, in cm_binding.cpp.
    Result<> bind(CmId& id, const SocketAddress& address);
    [[nodiscard]] bool port_is_free(const CmId& id, const SocketAddress& address, bool exclusive) const;
    void release_port(CmId& id);
    [[nodiscard]] CmId* find_listener(u64 service, const Gid& address) const;
    Result<> run(CmId& id, const rdma_ucm_bind_ip& command);
    Result<> run(CmId& id, const rdma_ucm_listen& command);
    Result<> run(CmId& id, const rdma_ucm_resolve_ip& command);
    void resolve(CmId& id);
    static Result<> run(CmId& id, const rdma_ucm_resolve_route& command);
    Result<rdma_ucm_create_id_resp> run(CmId& id, const rdma_ucm_join_ip_mcast& command);

    // The other commands, in cm_commands.cpp.
    template <class Command>
    Result<Reply> dispatch(CmChannel& channel, ConstBytes command);
    Result<Reply> create_id(CmChannel& channel, const rdma_ucm_create_id& command);
    Result<Reply> leave_group(CmChannel& channel, u32 membership);
    Result<rdma_ucm_destroy_id_resp> run(CmId& id, const rdma_ucm_destroy_id& command);
    Result<rdma_ucm_query_route_resp> run(CmId& id, const rdma_ucm_query& command) const;
    static Result<ib_uverbs_qp_attr> run(CmId& id, const rdma_ucm_init_qp_attr& command);
    static Result<> run(CmId& id, const rdma_ucm_set_option& command);

    // What the program starts, in cm_sending.cpp.
    Result<> run(CmId& id, const rdma_ucm_connect& command);
    Result<> run(CmId& id, const rdma_ucm_accept& command);
    Result<> run(CmId& id, const rdma_ucm_reject& command);
    Result<> run(CmId& id, const rdma_ucm_disconnect& command);
    static Result<> run(CmId& id, const rdma_ucm_notify& command);
    [[nodiscard]] static wire::Mad message(const CmId& id, wire::CmMessage type);
    void send_once(CmId& id, const wire::Mad& mad, CmState next);
    void send_until_answered(CmId& id, const wire::Mad& mad, CmState next);
    void reject(CmId& id, wire::cm::Reason reason, ConstBytes private_data = {});
    void hang_up(CmId& id);
    void enter_timewait(CmId& id) const;
    void on_timer(CmId& id);

    // What the peer starts, in cm_receiving.cpp.
    void on_request(const Path& back, const wire::Mad& mad, Time came);
    void await_listener(const Path& back, const wire::Mad& mad, Time came);
    void retry_early_requests();
    void refuse(const Path& back, const wire::Mad& request, wire::cm::Reason reason) const;
    void on_repeated_request(CmId& id, const wire::Mad& mad);
    void on_rep(CmId& id, const wire::Mad& mad);
    void on_rej(CmId& id, const wire::Mad& mad);
    void on_dreq(CmId& id, const wire::Mad& mad);
    static void on_sidr_rep(CmId& id, const wire::Mad& mad);
    void on_stray(const Path& back, const wire::Mad& mad) const;
    [[nodiscard]] CmId* find_addressee(const Path& back, const wire::Mad& mad) const;

    EventLoop& loop_;
    const Router& router_;
    MadOwners& owners_;
    Sender send_;
    CmTiming timing_;
    std::mt19937_64 random_{std::random_device{}()};
    u32 last_handle_ = 0;
    std::map<u32, std::unique_ptr<CmChannel>> channels_;
    std::map<u32, std::unique_ptr<CmId>> ids_;
    // By port space and port, as in a service id.
    std::multimap<u64, CmId*> ports_;
    // The id that has each multicast membership.
    std::map<u32, CmId*> members_;
    // Passive ids by their peer's address and communication id, which is how a repeated request is known.
    std::map<std::pair<Gid, u32>, CmId*> requests_;

    struct EarlyRequest {
        Path back;
        wire::Mad mad;
        Time came;
    };
    std::deque<EarlyRequest> early_requests_;
    EventLoop::Timer early_timer_{loop_, [this] { retry_early_requests(); }};
};

// How a datagram reaches the end of a path.
ib_uverbs_ah_attr address_of(const Path& path, const CmTerms& terms);

}  // namespace pvroce::cm

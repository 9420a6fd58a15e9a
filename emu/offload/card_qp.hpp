// A guest's RC or UD QP, mirrored on the card. A request keeps its slot in the guest's ring until it has completed.
#pragma once

#include "emu/offload/address_handles.hpp"
#include "emu/offload/queue_pair.hpp"

namespace pvroce::offload {

class CardQp final : public QueuePair {
public:
    static Result<std::unique_ptr<QueuePair>> create(Poller& poller, rm::QpSetup setup);

    void leave() override;
    void modify(const rm::QpChange& /*change*/) override { changing_ = true; }
    Result<> finish_modify(const rm::QpChange& change) override;
    void finish_query(abi::QpAttributes& shown) override;

    void serve() override;
    void finish(const ibv_wc& entry) override;
    void enter_error(std::optional<abi::Event> event) override;

private:
    class SendBatch;

    // A request's id on the card is its count in the ring and these bits, all mixed with `secret_`. So it cannot be
    // taken for an SRQ's receive, which keeps the guest's id.
    static constexpr u64 is_receive = u64{1} << 32;
    static constexpr u64 is_extra = u64{1} << 33;
    static constexpr u64 is_marker = u64{1} << 34;

    CardQp(Poller& owner, rm::QpSetup setup, Qpn qpn, Tracked<ibv_qp> qp);

    Result<> change_card(const rm::QpChange& change);
    void drain_cqs();
    void forget_posts();
    void post_receives();
    void flush_unposted();
    void deliver(rm::Cq& cq, u64 wr_id, u32 side, const ibv_wc& entry);
    void note_failure(const ibv_wc& entry, bool of_send);

    void post_sends();
    bool post(SendBatch& batch);
    void ask_for_completion(ibv_send_wr& request);
    bool find_handle(const queue::SendRequest& request, u32 index, ibv_ah*& found, QpError& error);
    void fetch_handle(const AddressHandles::Path& path);
    void hold_back(const queue::SendRequest& request, const QpError& error);
    bool post_marker();
    void finish_marker(const ibv_wc& entry);

    CardCq& card_send_cq_;
    const u64 secret_;
    u32 posted_sends_ = 0;
    u32 posted_receives_ = 0;
    u32 extra_entries_ = 0;
    // Whether the last send that the card was given will complete visibly.
    bool tail_is_signaled_ = true;
    // Why the card refused the first send that it has not taken, if it did.
    QpError send_refusal_;
    // Whether it refused the first receive that it has not taken.
    bool refused_receive_ = false;
    // Set while another thread changes the QP on the card.
    bool changing_ = false;
    bool awaits_handle_ = false;
    AddressHandles handles_;
    Tracked<ibv_qp> qp_;
};

}  // namespace pvroce::offload

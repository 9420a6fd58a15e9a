// Gives the requests in a guest's send queue to the card, and keeps count of those that the card has.
#pragma once

#include "emu/offload/address_handles.hpp"
#include "emu/offload/queues.hpp"

namespace pvroce::offload {

class CardQp;

class CardSender {
public:
    CardSender(CardQp& qp, CardCq& cq) : qp_{qp}, cq_{cq} {}

    // The count in the send queue of the first request that the card has not been given.
    [[nodiscard]] u32 posted() const { return posted_; }
    // Whether the last request that the card was given will complete visibly.
    [[nodiscard]] bool tail_is_signaled() const { return tail_is_signaled_; }

    // Posts what it can of the rest.
    void post_requests();
    // For when the card has nothing, and requests that it never saw may have been flushed.
    void skip_flushed();
    // The first request that the card has not taken is to be flushed, whatever the card said of it.
    void forget_refusal() { refusal_ = {}; }
    // For when the card has dropped all that it had.
    void forget_posts();

    // Frees the CQ entry of a request that was signaled on the card only.
    void release_extra_entry();
    void finish_marker(const ibv_wc& entry);

private:
    class Batch;

    bool post(Batch& batch);
    void ask_for_completion(ibv_send_wr& request);
    void hold_back(const queue::SendRequest& request, const QpError& error);
    bool post_marker();
    bool find_handle(const queue::SendRequest& request, u32 index, ibv_ah*& found, QpError& error);
    void fetch_handle(const AddressHandles::Path& path);

    CardQp& qp_;
    CardCq& cq_;
    u32 posted_ = 0;
    u32 extra_entries_ = 0;
    bool tail_is_signaled_ = true;
    // Why the card refused the first request that it has not taken, if it did.
    QpError refusal_;
    bool awaits_handle_ = false;
    AddressHandles handles_;
};

}  // namespace pvroce::offload

// Places a flow's messages, during polls of the QP's receive CQ. It takes only the routine case. A message that it
// leaves in the ring goes back to the sender's queue after a while, and the daemon then delivers it or fails it.
#pragma once

#include "client/direct/peer_memory.hpp"
#include "emu/queue/opcodes.hpp"

namespace pvroce::client::direct {

// The caller holds the receive CQ's lock.
class Receiver {
public:
    explicit Receiver(const Endpoint& endpoint);

    // Places up to `most` messages, and returns whether there were any.
    bool poll(u32 most) {
        const u64 claim = flow_.claim.load(std::memory_order_relaxed);
        const bool has_placed = flow_.has_message(static_cast<u32>(claim / 2)) && place_messages(claim, most);
        if (const u32 armed = cq_arm(); flow_.needs_daemon.load(std::memory_order_relaxed) != armed)
            flow_.needs_daemon.store(armed, std::memory_order_relaxed);
        return has_placed;
    }

    // The daemon is to deliver the messages that match these cq_arm bits, until the next poll.
    void stop_polling(u32 arm);
    // Returns true, and stops polling, if nothing has come since the last call.
    bool unlist_if_idle();
    [[nodiscard]] Host& host() const { return endpoint_.host; }

    bool is_listed = false;
    Passes passes;

private:
    // A private copy of a message's fields, which the peer can change at any time.
    struct Arrival {
        const Message& shared;
        Message::Header header;
        const queue::Opcode& opcode;
    };

    [[nodiscard]] u32 cq_arm() const;
    bool place_messages(u64 claim, u32 most);
    bool place(const Message& message);
    bool place_in_receive(const Arrival& arrival, LocalBytes& destination);
    bool fill(const Arrival& arrival, const LocalBytes& destination);
    void give_back(u32 count, ConstBytes receive);

    const Endpoint& endpoint_;
    const QpView& qp_;
    Flow& flow_;
    PeerMemory peer_;
    // The claim of a message whose copy has failed, so that no poll tries it again.
    std::optional<u64> failed_claim_;
    bool has_failed_copy_ = false;
    bool was_used_ = true;
};

}  // namespace pvroce::client::direct

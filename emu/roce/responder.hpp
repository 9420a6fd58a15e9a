// The side of a QP that carries out the peer's requests, and answers them.
#pragma once

#include <vector>

#include "emu/abi/pvrdma/verbs.hpp"
#include "emu/mem/copier.hpp"
#include "emu/mem/layout.hpp"
#include "emu/queue/work_queue.hpp"
#include "emu/roce/checkpoint.hpp"
#include "emu/roce/tx_batch.hpp"
#include "emu/wire/packet.hpp"

namespace pvroce::roce {

class QueuePair;

// A READ or an atomic, kept so that it can be answered, and answered again.
struct Reply {
    Psn first;
    Psn end;
    // The next packet to send, unless it is `stop`.
    Psn next;
    Psn stop;
    // Where the next packet's bytes are, or the atomic's result.
    u64 value;
    Key rkey;
    u32 remaining;
    u32 msn;
    bool is_atomic;
    bool begun;
    bool answered;
};

class Responder {
public:
    explicit Responder(QueuePair& qp) : qp_{qp} {}

    void reset();
    void start_at(Psn psn) { expected_ = psn; }

    void receive(const wire::Packet& packet);
    // In short_path.cpp. If it returns false it has changed nothing.
    bool receive_single(Engine& engine, const wire::Packet& packet, queue::KeyTable::Recent& recent);
    void receive_datagram(const wire::Packet& packet);
    void save(Checkpoint& checkpoint) const;
    void restore(const Checkpoint& checkpoint);
    // The expected packet's payload could not be copied.
    void fail_copy(Target target);
    // No more of the QP's memory is read for the peer.
    void drop_replies();
    // Sends up to `budget` responses, then any ACK that may follow them. Returns whether it sent anything.
    bool transmit(TxBatch& batch, u32 budget);
    // Returns whether any are left.
    bool flush_receives(u32 budget);

    [[nodiscard]] Psn expected() const { return expected_; }
    [[nodiscard]] bool has_output() const { return syndrome_.has_value() || has_replies(); }

private:
    // What to do about a request that cannot be carried out.
    struct Rejection {
        QpError error;
        u8 syndrome = 0;
        explicit operator bool() const { return static_cast<bool>(error); }
    };

    // Requests, in responder_receive.cpp.
    bool is_in_sequence(const wire::Packet& packet);
    Rejection carry_out(const wire::Packet& packet);
    Rejection on_send(const wire::Packet& packet);
    Rejection on_write(const wire::Packet& packet);
    Rejection admit_write(const wire::Packet& packet, mem::MrCursor& place);
    [[nodiscard]] bool place_write(mem::MrCursor place, ConstBytes payload);
    Rejection on_read(const wire::Headers& headers);
    Rejection on_atomic(const wire::Headers& headers);
    Rejection check_access(const wire::Headers& headers, u32 length, u32 access, mem::MrCursor& place) const;
    void reject(const Rejection& rejection);

    // The receive queue, in responder_queue.cpp.
    QpError take_receive();
    QpError fill_receive(u32 offset, ConstBytes data) const;
    void complete_receive(abi::Cqe entry, const wire::Headers& headers);
    void fail_receive(abi::WcStatus status, Cause cause);
    QpError deliver_datagram(const wire::Packet& packet);

    // Answers, in responder_reply.cpp.
    void answer(u8 syndrome);
    void keep_replies(u32 count);
    Rejection make_room_for_reply();
    void add_reply(const Reply& reply);
    void repeat_reply(const wire::Headers& headers);
    void send_replies(TxBatch& batch, u32 budget);
    // Returns false, with nothing changed, if a copy has failed that it cannot blame on one packet.
    bool try_replies(TxBatch& batch, u32 budget, bool one_by_one);
    // With `at_once`, the payload's copy is not deferred.
    QpError send_reply(TxBatch& batch, Reply& reply, bool at_once);
    void fail_reply(Reply& reply, const QpError& error);
    [[nodiscard]] bool has_replies() const { return unsent_ != reply_count_; }
    Reply& reply_at(u32 count) { return replies_[count & (replies_.size() - 1)]; }

    QueuePair& qp_;
    Psn expected_;
    u32 msn_ = 0;
    // The ACK or NAK that is due.
    std::optional<u8> syndrome_;
    // After a NAK, later packets are dropped in silence until the expected one comes.
    bool nak_sent_ = false;
    bool has_receive_ = false;

    // The message in progress, if its kind is send or write.
    wire::Kind message_ = wire::Kind::invalid;
    u32 received_ = 0;
    u32 write_length_ = 0;
    Key write_key_{};
    u64 write_address_ = 0;
    // The start of a WRITE's tail, when that comes in the packet before the last.
    u8 early_tail_size_ = 0;
    std::array<u8, mem::longest_tail> tail_{};

    // Counts of replies: oldest_ <= unsent_ <= reply_count_.
    u32 oldest_ = 0;
    u32 unsent_ = 0;
    u32 reply_count_ = 0;
    std::vector<Reply> replies_;

    queue::RecvRequest receive_;
};

}  // namespace pvroce::roce

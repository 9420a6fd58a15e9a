// The one implementation of the verbs' rules for moving bytes: it checks keys, copies, and completes receives.
//
// Bytes land before anything says so. A request whose copies have been queued is *pending*: nothing about its QP has
// changed yet. More requests for that QP may follow it, so that their copies share a system call. The caller then has
// the copier run, and calls finish() for each in order, which is when receives complete and the QP's state moves.
//
// A method that can fail gives null, or a pointer to the reason, which is good until the next call. Reasons are large,
// and passing an empty one by value made a small message a quarter slower.
#pragma once

#include "emu/queue/completion_writer.hpp"
#include "emu/queue/request.hpp"

namespace pvroce::queue {

class Executor {
public:
    static constexpr u32 most_pending = 32;

    explicit Executor(CompletionWriter& completions) : completions_{completions} {}

    // Forgets the keys that have passed their checks, which may be deregistered between two turns.
    void begin_turn(bool caches_keys) {
        for (KeyTable::Cache& cache : key_caches_) cache.pd = nullptr;
        caches_keys_ = caches_keys;
    }

    [[nodiscard]] u32 pending() const { return pending_; }
    // Whether a SEND or a WRITE, or a response, may follow those that are pending.
    [[nodiscard]] bool takes_request() const { return takes_ == Takes::requests && pending_ != most_pending; }
    [[nodiscard]] bool takes_response() const { return takes_ == Takes::responses && pending_ != most_pending; }

    // The request is refused, done, or pending. A READ is only checked, and its bytes are fetched with read().
    // A refusal behind pending requests has no effect, and does not count: try again once they are finished.
    [[nodiscard]] const Refusal* execute(Target& target, const Request& request);
    // The same, but a request that fails its checks has no effect, and its refusal fails no receive.
    [[nodiscard]] const Refusal* attempt(Target& target, const Request& request);
    // For the oldest pending request, which is given again. After a refusal, the later ones have not been executed.
    [[nodiscard]] const Refusal* finish(Target& target, const Request& request);
    // Ends a batch, whether or not all of it was finished.
    void end_batch() {
        pending_ = finished_ = slots_ahead_ = 0;
        copier.reset();
        if (awaited_ == nullptr) return;
        awaited_->is_awaited = false;
        completions_.publish_later(*std::exchange(awaited_, nullptr));
    }
    // The word's former value, when the last request to be done was an atomic.
    [[nodiscard]] u64 atomic_result() const { return copier.original(); }

    // Fetches part of a READ's bytes. `copy` stands in for memcpy() where the memory is mapped.
    template <class Copy>
    [[nodiscard]] const QpError* read(const Target& target, Key key, u64 address, Bytes to, Copy copy) {
        return fetch(target, {key, address, to.size()}, abi::access::remote_read, to, copy) ? nullptr : &refusal_.error;
    }

    // Fetches part of the bytes that one of the QP's own requests sends.
    template <class Copy>
    [[nodiscard]] const QpError* gather(const Target& qp, const SendRequest& request, u64 offset, Bytes to, Copy copy) {
        if (request.inline_data != nullptr) return copy(to.data(), request.inline_data + offset, to.size()), nullptr;
        const bool is_done = request.sges.walk(offset, to.size(), [&](const abi::Sge& part, u64 done) {
            return fetch(qp, {Key{part.lkey}, part.addr, part.length}, 0, to.subspan(done, part.length), copy);
        });
        return is_done ? nullptr : &refusal_.error;
    }

    // Where the start of a READ's range lies, or of part of the bytes that one of the QP's own requests sends. They
    // give nothing if the key does not allow it. The place is good until the batch ends, or the copier runs.
    [[nodiscard]] std::optional<mem::Extent> locate(const Target& qp, const Range& range, u32 access);
    [[nodiscard]] std::optional<mem::Extent> locate(const Target& qp, const SendRequest& request, u64 offset, u64 size);

    // Stores part of the response to one of the QP's own requests. Like a request, it is refused, done, or pending.
    [[nodiscard]] const QpError* store_response(const Target& qp, const SgeList& sges, u64 offset, ConstBytes data);
    // The same for an atomic's result, which needs a home until it is copied.
    [[nodiscard]] const QpError* store_response(const Target& qp, const SgeList& sges, u64 original);
    // Returns whether the oldest pending response has landed.
    [[nodiscard]] bool finish_response() { return steps_[finished_++].copies_end <= copier.copied(); }

    // For the requests that change keys and send nothing. The copier is idle.
    QpError execute_locally(const Target& qp, const SendRequest& request);
    // Completes the receive that has been begun, if there is one, with the flush status.
    void flush_begun_receive(Target& target);

    mem::Copier copier;

private:
    enum class Takes : u8 { requests, responses, nothing };

    // What will be true of the QP once a request's bytes have landed.
    struct Step {
        // The copier's count of bytes at the end of this request's.
        u64 copies_end;
        // Unused for a message that comes whole.
        Message message;
        // The receive that it uses, or null. If it is new, it is in `fetched`.
        const RecvRequest* receive;
        // The receive that is begun and not completed after this request, or null.
        const RecvRequest* begun_receive;
        u64 response_word;
        RecvRequest fetched;
    };

    const Refusal* execute(Target& target, const Request& request, bool acts_on_refusal);

    // If these return false, the error is in `refusal_`.
    bool check(const Target& qp, const Pd* pd, const Range& range, u32 access, mem::MrCursor& cursor) {
        KeyTable::Cache& cache =
            key_caches_[(access & (abi::access::local_write | abi::access::remote_write)) != 0 ? 1 : 0];
        if (cache.find(pd, range, access, cursor)) [[likely]]
            return true;
        const std::optional<mem::MrCursor> found =
            look_up(qp, pd, range.key, range.address, range.length, access, cache);
        if (found) cursor = *found;
        return found.has_value();
    }
    std::optional<mem::MrCursor> look_up(const Target& qp, const Pd* pd, Key key, u64 address, u64 length, u32 access,
                                         KeyTable::Cache& cache);
    template <class Copy>
    bool fetch(const Target& qp, const Range& range, u32 access, Bytes to, Copy copy) {
        mem::MrCursor from;
        return check(qp, qp.queues.pd, range, access, from) && (copier.read(from, to, copy) || note_memory_fault());
    }
    bool scatter(const Target& qp, const Pd* pd, const SgeList& sges, u64 offset, ConstBytes data);
    // Returns false.
    bool note_memory_fault();
    // These fill in `refusal_`. The second keeps its error.
    const Refusal* refusal(const QpError& error, Refusal::Kind kind, abi::WcStatus receive_status = PVRDMA_WC_SUCCESS);
    const Refusal* refusal(Refusal::Kind kind, abi::WcStatus receive_status = PVRDMA_WC_SUCCESS);
    const Refusal* check_remote(const Target& target, const Range& range, u32 access, mem::MrCursor& cursor);

    // These check a request and copy its bytes, or queue the copies. They change nothing but the step.
    const Refusal* start(const Target& target, const Request& request, Step& step);
    const Refusal* start_send(const Target& target, const Request& request, Step& step);
    const Refusal* start_datagram(const Target& target, const Datagram& datagram, ConstBytes payload, Step& step);
    const Refusal* start_write(const Target& target, const Request& request, Step& step);
    bool write_segment(mem::MrCursor to, ConstBytes payload, Message& message);
    const Refusal* start_atomic(const Target& target, const Request& request);
    const Refusal* start_flush(const Target& target, const Request& request);
    const Refusal* find_receive(const Target& target, Step& step);

    // These change the QP.
    const Refusal* commit(Target& target, const Request& request, Step& step);
    // Does what follows from `refusal_`.
    const Refusal* refuse(Target& target, Step& step);
    void take_from_srq(const QpQueues& qp);
    void complete_receive(Target& target, const abi::Cqe& entry, bool solicited);

    CompletionWriter& completions_;
    // One for memory that is read, and one for memory that is written.
    std::array<KeyTable::Cache, 2> key_caches_;
    bool caches_keys_ = false;
    Refusal refusal_;
    u32 pending_ = 0;
    u32 finished_ = 0;
    // The slots of the receive queue that the pending requests will free.
    u32 slots_ahead_ = 0;
    WorkQueue* awaited_ = nullptr;
    Takes takes_ = Takes::nothing;
    std::array<Step, most_pending> steps_{};
};

}  // namespace pvroce::queue

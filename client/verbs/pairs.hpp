// Puts a context's QPs on the library path. The first few ask as they are connected. Later ones ask once they are busy,
// because each pair takes shared memory.
#pragma once

#include "client/direct/paired_qp.hpp"
#include "client/link.hpp"

namespace pvroce::client {

struct Context;
struct Qp;

class Pairs final : public direct::Host {
public:
    explicit Pairs(Context& context) : context_{context} {}

    // For the OpenContext command.
    void describe(abi::host::OpenContext& request);
    [[nodiscard]] bool is_offered() const { return is_offered_; }
    // For a QP that has entered RTR.
    void on_connected(Qp& qp, u32 peer_number);
    // For each post or receive of a connected QP that has no pair. It never waits for the daemon.
    void on_use(Qp& qp);
    // Comes before the QP is reset or destroyed.
    void leave(Qp& qp);
    // Returns when no thread of this program can be using an MR that has been deregistered.
    void await_passes();
    // For a forked child, which must not use or free its parent's.
    void disown();

private:
    void ring_doorbell(u32 qp_handle) override;
    bool can_touch(const direct::Memory& memory, u64 address, u64 length, bool writes) override;
    // The caller holds the lock.
    void adopt(Qp& qp, const direct::Grant& grant, const std::vector<Fd>& files);

    Context& context_;
    bool is_offered_ = false;
    // Whoever holds it waits for nothing else.
    QueueLock lock_;
    std::vector<std::shared_ptr<direct::PairedQp>> all_;
    direct::MappedTables tables_;
    // The QP whose request the daemon is yet to answer, and a count of the requests.
    Qp* asking_ = nullptr;
    u32 requests_ = 0;
    std::atomic<u32> refusals_{0};
};

}  // namespace pvroce::client

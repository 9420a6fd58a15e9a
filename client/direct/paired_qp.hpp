// A QP that is on the library path.
#pragma once

#include "client/direct/completion_queue.hpp"
#include "client/direct/receiver.hpp"
#include "client/direct/sender.hpp"

namespace pvroce::client::direct {

class PairedQp {
public:
    // `files` are the descriptors of an OpenPair's reply. It gives null if they cannot be mapped.
    static std::shared_ptr<PairedQp> create(Host& host, const QpView& qp, const Grant& grant,
                                            std::span<const int> files) {
        auto pair = Mapping::shared(files[0], 0, sizeof(PairMemory));
        auto own = Mapping::shared(files[1], 0, sizeof(ExportTable), PROT_READ);
        auto peers = Mapping::shared(files[2], 0, sizeof(ExportTable), PROT_READ);
        if (!pair || !own || !peers) return nullptr;
        for (const Mapping* const each : {&*pair, &*own, &*peers}) madvise(each->data(), each->size(), MADV_DONTDUMP);
        return std::make_shared<PairedQp>(host, qp, grant, std::move(*pair), std::move(*own), std::move(*peers));
    }

    PairedQp(Host& host, const QpView& qp, const Grant& grant, Mapping pair, Mapping own, Mapping peers)
        : endpoint_{host, qp, grant, std::move(pair), std::move(own), std::move(peers)} {}

    // Afterwards no poll uses it. The daemon carries out whatever it has left unfinished.
    void leave_cqs() {
        endpoint_.qp.send_cq.remove(sender);
        endpoint_.qp.recv_cq.remove(receiver);
    }

    // Returns when no thread can still be using an MR that was withdrawn before the call.
    void await_passes() const {
        sender.passes.await();
        receiver.passes.await();
    }

    // A forked child has its parent's, and must not use it.
    [[nodiscard]] bool is_inherited() const { return generation_ != fork_generation; }

private:
    const Endpoint endpoint_;
    const u32 generation_ = fork_generation;

public:
    Sender sender{endpoint_};
    Receiver receiver{endpoint_};
};

}  // namespace pvroce::client::direct

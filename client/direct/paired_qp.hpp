// A QP that is on the library path.
#pragma once

#include "client/descriptor.hpp"
#include "client/direct/completion_queue.hpp"
#include "client/direct/receiver.hpp"
#include "client/direct/sender.hpp"

namespace pvroce::client::direct {

// The export tables that a context has mapped. Its pairs share them.
class MappedTables {
public:
    // Gives null if it cannot be mapped.
    std::shared_ptr<const Mapping> map(int file) {
        std::erase_if(by_inode_, [](const auto& entry) { return entry.second.expired(); });
        std::weak_ptr<const Mapping>& known = by_inode_[FileId::of(file).inode];
        if (std::shared_ptr<const Mapping> mapped = known.lock()) return mapped;
        auto mapping = Mapping::shared(file, 0, sizeof(ExportTable), PROT_READ);
        if (!mapping) return nullptr;
        const auto mapped = std::make_shared<const Mapping>(std::move(*mapping));
        known = mapped;
        return mapped;
    }

private:
    std::map<ino_t, std::weak_ptr<const Mapping>> by_inode_;
};

class PairedQp {
public:
    // `files` are the descriptors of an OpenPair's reply. It gives null if they cannot be mapped.
    static std::shared_ptr<PairedQp> create(Host& host, const QpView& qp, const Grant& grant,
                                            std::span<const int> files, MappedTables& tables) {
        auto pair = Mapping::shared(files[0], 0, sizeof(PairMemory));
        const std::array both{tables.map(files[1]), tables.map(files[2])};
        if (!pair || !both[0] || !both[1]) return nullptr;
        madvise(pair->data(), pair->size(), MADV_DONTDUMP);
        return std::make_shared<PairedQp>(Endpoint{host, qp, grant, std::move(*pair), both[0], both[1]});
    }

    explicit PairedQp(Endpoint endpoint) : endpoint_{std::move(endpoint)} {}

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

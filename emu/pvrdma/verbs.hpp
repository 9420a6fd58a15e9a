// The commands that guests and host programs share.
#pragma once

#include "emu/abi/pvrdma/commands.hpp"
#include "emu/rm/resources.hpp"

namespace pvroce::pvrdma {

// How one kind of driver lays out its queues.
struct QueueConventions {
    abi::HeaderLayout layout;
    // Whether UC and inline data are on offer.
    bool extended;
    std::function<Result<mem::RingMemory>(GuestAddress, u32 pages)> find_memory;
    rm::SignalWord status_word;
    rm::SignalWord arm_word;
    // Whether the doorbells of every context but the kernel's are plain memory.
    bool mapped_doorbells = false;
};

// Whether the driver waits for the response.
enum class Awaited : bool { no, yes };

// Runs the request on `handler` if it is one of `Bodies`.
template <class... Bodies, class Handler>
std::optional<Result<Awaited>> dispatch(Handler& handler, const abi::Request& request, abi::Response& response) {
    std::optional<Result<Awaited>> outcome;
    const auto attempt = [&]<class Body>(std::type_identity<Body>) {
        if (request.command != Body::command) return false;
        outcome = handler.run(load<Body>(request.body.data())).map([&response](auto... reply) {
            static_assert((std::is_same_v<decltype(reply), typename Body::Reply> && ...));
            static_assert(sizeof(typename Body::Reply) <= sizeof response.body);
            (store(response.body.data(), reply), ...);
            return Awaited{!std::is_same_v<typename Body::Reply, abi::NoReply>};
        });
        return true;
    };
    (attempt(std::type_identity<Bodies>{}) || ...);
    return outcome;
}

// Keeps the access flags that mean something here, unless they make no sense together.
Result<u32> checked_mr_access(u32 flags);

inline abi::CreateMr::Reply keys_of(const rm::Region* region) {
    // A guest that guesses the key can already be fast-registering it on a poll core.
    const std::lock_guard lock{region->lock};
    return {region->handle, region->mpt.key, region->remote_key.value_or(region->mpt.key)};
}

class Verbs {
public:
    Verbs(rm::Resources& resources, QueueConventions conventions)
        : resources_{resources}, conventions_{std::move(conventions)} {}

    Result<Awaited> execute(const abi::Request& request, abi::Response& response);

    Result<abi::PortAttributes> run(const abi::QueryPort& command) const;
    static Result<u16> run(const abi::QueryPkey& command);
    Result<abi::HandleReply> run(const abi::CreatePd& command);
    Result<> run(const abi::DestroyPd& command) { return resources_.regions.destroy_pd(command.handle); }
    Result<> run(const abi::DestroyMr& command) { return resources_.regions.destroy_mr(command.handle); }
    Result<abi::CreateCq::Reply> run(const abi::CreateCq& command, u32 channel = 0);
    Result<> run(const abi::DestroyCq& command) { return resources_.queues.destroy_cq(command.handle); }
    Result<abi::CreateQp::Reply> run(const abi::CreateQp& command);
    Result<> run(const abi::ModifyQp& command) {
        return resources_.qps.modify(command.handle, command.mask, command.attributes);
    }
    Result<abi::QpAttributes> run(const abi::QueryQp& command) const { return resources_.qps.query(command.handle); }
    Result<> run(const abi::DestroyQp& command) { return resources_.qps.destroy(command.handle); }
    Result<abi::HandleReply> run(const abi::CreateSrq& command);
    Result<> run(const abi::ModifySrq& command) const;
    Result<abi::SrqAttributes> run(const abi::QuerySrq& command) const;
    Result<> run(const abi::DestroySrq& command) { return resources_.queues.destroy_srq(command.handle); }

    // Moves a CQ's unpolled entries, which must be no more than `entries`, to a new ring.
    Result<> resize(u32 handle, const abi::CreateCq& replacement, u32 entries);
    Result<> resize(u32 handle, const abi::CreateSrq& replacement);

private:
    [[nodiscard]] Result<std::unique_ptr<rm::Srq>> build_srq(const abi::CreateSrq& command) const;
    [[nodiscard]] Result<std::unique_ptr<rm::Cq>> build_cq(const abi::CreateCq& command) const;

    rm::Resources& resources_;
    QueueConventions conventions_;
};

}  // namespace pvroce::pvrdma

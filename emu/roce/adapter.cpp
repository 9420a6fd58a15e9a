#include "emu/roce/adapter.hpp"

#include "emu/rm/context.hpp"
#include "emu/roce/engine.hpp"

namespace pvroce::roce {
namespace {

// Numbers below this are InfiniBand's own. Stopping short of 2^16 slots keeps 0xffffff, multicast, unused.
constexpr u32 first_ordinary_qpn = 17;
constexpr u32 qp_slots = (1U << 16) - 1;
constexpr u32 qpn_generation_bits = 8;

}  // namespace

Adapter::Adapter(rm::Device& served, rm::Cores& cores, std::span<Engine* const> engines)
    : device{served}, cores_{cores}, engines_{engines}, qps_{first_ordinary_qpn, qp_slots, qpn_generation_bits} {}

Result<std::unique_ptr<rm::Qp>> Adapter::create_qp(rm::QpSetup setup) {
    const bool is_gsi = setup.type == abi::QpType::gsi;
    if (is_gsi && find(Qpn::gsi) != nullptr) return fail(Cause::object_in_use, "QP 1 already exists");
    const auto number = is_gsi ? raw(Qpn::gsi) : setup.client->udp() ? qps_.reserve_at_random() : qps_.reserve();
    if (!number) return fail(Cause::limit_reached, "all of the device's QP numbers are in use");
    auto qp = std::make_unique<QueuePair>(*this, std::move(setup), Qpn{*number});
    qps_.publish(*number, qp.get());
    return qp;
}

Environment& Adapter::environment(u32 core) const { return engines_[core]->environment; }

void Adapter::withdraw_qp(rm::Qp& qp) { qps_.erase(raw(qp.number)); }

// Other cores read only a QP's number, core, endpoint and last error, so it keeps nothing that belongs to its client.
void Adapter::outlast_stall(std::unique_ptr<rm::Qp>& qp) {
    static_cast<QueuePair&>(*qp).pairing.reset();
    qp->charge = {};
    qp->group.reset();
    qp->memory = {};
    cores_.free_later(std::move(qp));
}

// Other cores get no further than the check of a region's PD.
void Adapter::outlast_stall(std::unique_ptr<rm::Region>& region) {
    region->charge = {};
    region->layout = {};
    region->atomics_ban.reset();
    cores_.free_later(std::move(region));
}

Result<> Adapter::attach(rm::Qp& qp, const Gid& group) {
    const std::lock_guard lock{groups_mutex_};
    Groups groups = groups_.get();
    std::vector<Qpn>& members = groups[group];
    if (groups.size() > abi::limits::multicast_groups || members.size() == abi::limits::qps_per_multicast_group) {
        return fail(Cause::limit_reached, "a device has at most {} multicast groups of {} QPs",
                    abi::limits::multicast_groups, abi::limits::qps_per_multicast_group);
    }
    members.push_back(qp.number);
    publish(std::move(groups));
    return {};
}

Result<> Adapter::detach(rm::Qp& qp, const Gid& group) {
    const std::lock_guard lock{groups_mutex_};
    Groups groups = groups_.get();
    std::erase(groups[group], qp.number);
    if (groups[group].empty()) groups.erase(group);
    publish(std::move(groups));
    return {};
}

std::optional<rm::PairGrant> Adapter::pair(rm::Qp& qp, const rm::CoreAccess& cores) {
    return grant_pair(static_cast<QueuePair&>(qp), cores);
}

void Adapter::publish(Groups groups) { cores_.retire(groups_.replace(std::move(groups))); }

bool Adapter::hears(Qpn qpn, const Gid& source, const Gid& dest) const {
    const QueuePair* const qp = find(qpn);
    return qp != nullptr && qp->udp && qp->udp->hears(source, dest);
}

std::span<const Qpn> Adapter::members(const Gid& group) const {
    const Groups& groups = groups_.get();
    const auto found = groups.find(group);
    return found == groups.end() ? std::span<const Qpn>{} : found->second;
}

}  // namespace pvroce::roce

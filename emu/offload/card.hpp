// One VM's context on a verbs device, of which it uses the first port. Any thread but a poll core may call it.
#pragma once

#include <infiniband/verbs.h>

#include "emu/abi/pvrdma/device.hpp"
#include "emu/abi/pvrdma/verbs.hpp"
#include "emu/base/fail.hpp"
#include "emu/offload/resource_tracker.hpp"

namespace pvroce::offload {

// All but the address.
ibv_qp_attr card_attributes(const abi::QpAttributes& from);

// A port that is down may have no GID to tell by.
bool speaks_roce_v2(ibv_transport_type transport, const ibv_port_attr& port, std::span<const ibv_gid_entry> gids);

class Card {
public:
    static constexpr u8 port = 1;
    // Entries that a CQ on the card has beyond the guest's, for completions that only the daemon asked for.
    static constexpr u32 spare_entries = 255;

    static Result<std::unique_ptr<Card>> open(const std::string& name);

    template <class T, class Create>
    Result<Tracked<T>> make(std::string_view what, Create create, int (*destroy)(T*)) {
        if (Tracked<T> object = resources.make(create, destroy)) return object;
        return refusal(what, errno);
    }

    // Calls a verb, which gives 0 or an errno, unless the card has gone.
    template <class Verb>
    Result<> call(std::string_view what, Verb verb) {
        if (const int code = resources.use(verb)) return refusal(what, code);
        return {};
    }

    void narrow(abi::Capabilities& capabilities) const;
    [[nodiscard]] bool is_present() const;
    Result<ibv_port_attr> query_port();
    // These read the card's table each time, so that they follow its changes.
    Result<std::vector<ibv_gid_entry>> gids();
    Result<u8> index_of(const Gid& gid);
    Result<u32> interface();
    Result<ibv_ah_attr> path(const Gid& source, const abi::AddressAttributes& address);

    const std::string name;
    ResourceTracker resources;
    Tracked<ibv_context> context;
    Tracked<ibv_comp_channel> channel;

private:
    explicit Card(std::string device_name) : name{std::move(device_name)} {}

    Result<> start(ibv_device* device);
    [[nodiscard]] Failure refusal(std::string_view what, int code) const;

    std::string sysfs_path_;
    ino_t sysfs_inode_ = 0;
    ibv_device_attr limits_{};
    u32 gid_capacity_ = 0;
};

}  // namespace pvroce::offload

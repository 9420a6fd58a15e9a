// Finds the QPs that a RoCE frame is for. Poll cores use it without a lock.
#pragma once

#include "emu/roce/adapter.hpp"
#include "emu/wire/packet.hpp"

namespace pvroce::pmd {

class Switch {
public:
    struct Station {
        u32 id;
        Mac mac;
        roce::Adapter* adapter;
        // The host device reaches only itself, unless it has an interface on the switch.
        bool isolated;
    };
    using Stations = std::vector<Station>;

    // The caller keeps the result until a grace period has passed.
    [[nodiscard]] std::unique_ptr<const Stations> add(roce::Adapter& adapter, bool isolated) {
        Stations stations = stations_.get();
        stations.push_back({++last_id_, adapter.device.mac, &adapter, isolated});
        return stations_.replace(std::move(stations));
    }

    [[nodiscard]] std::unique_ptr<const Stations> remove(const roce::Adapter& adapter) {
        Stations stations = stations_.get();
        std::erase_if(stations, [&adapter](const Station& station) { return station.adapter == &adapter; });
        return stations_.replace(std::move(stations));
    }

    // Ids outlive a turn, which pointers do not.
    [[nodiscard]] const Station* find(u32 id) const {
        return find_if([id](const Station& station) { return station.id == id; });
    }

    // Calls `deliver` with each station and QP number that the frame is for. Returns whether any station has its MAC.
    template <class Deliver>
    bool route(const roce::Adapter& sender, ConstBytes frame, Deliver&& deliver) const {
        const Mac mac = wire::destination_mac(frame.data());
        const Qpn qpn = wire::peek_dest_qp(frame).value_or(Qpn{});
        if (mac.is_group()) {
            if (qpn == Qpn::multicast) route_multicast(sender, frame, deliver);
            return true;
        }
        const Station* const station = find_if([&mac](const Station& each) { return each.mac == mac; });
        if (station == nullptr || !reaches(sender, *station)) return false;
        deliver(*station, qpn);
        return true;
    }

private:
    template <class Predicate>
    const Station* find_if(Predicate matches) const {
        const Stations& stations = stations_.get();
        const auto found = std::ranges::find_if(stations, matches);
        return found != stations.end() ? &*found : nullptr;
    }

    [[nodiscard]] bool reaches(const roce::Adapter& sender, const Station& station) const {
        if (station.adapter == &sender) return true;
        return !station.isolated &&
               find_if([&sender](const Station& each) { return each.isolated && each.adapter == &sender; }) == nullptr;
    }

    template <class Deliver>
    void route_multicast(const roce::Adapter& sender, ConstBytes frame, Deliver& deliver) const {
        wire::Packet packet;
        if (wire::parse(frame, packet) != Cause::none) return;
        for (const Station& station : stations_.get()) {
            if (!reaches(sender, station)) continue;
            for (const Qpn member : station.adapter->members(packet.dest())) deliver(station, member);
        }
    }

    Published<Stations> stations_;
    u32 last_id_ = 0;
};

}  // namespace pvroce::pmd

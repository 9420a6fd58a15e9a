// Finds the QPs that a RoCE frame is for. Poll cores use it without a lock.
#pragma once

#include "emu/roce/adapter.hpp"
#include "emu/wire/packet.hpp"

namespace pvroce::pmd {

class Switch {
public:
    struct Station {
        // Ids outlive a turn, which pointers do not. None is 0.
        u32 id;
        Mac mac;
        roce::Adapter* adapter;
    };
    using Stations = std::vector<Station>;

    // The caller keeps the result until a grace period has passed.
    [[nodiscard]] std::unique_ptr<const Stations> add(roce::Adapter& adapter) {
        Stations stations = stations_.get();
        stations.push_back({++last_id_, adapter.device.mac, &adapter});
        return stations_.replace(std::move(stations));
    }

    [[nodiscard]] std::unique_ptr<const Stations> remove(const roce::Adapter& adapter) {
        Stations stations = stations_.get();
        std::erase_if(stations, [&adapter](const Station& station) { return station.adapter == &adapter; });
        return stations_.replace(std::move(stations));
    }

    [[nodiscard]] const Stations& stations() const { return stations_.get(); }
    [[nodiscard]] const Station* find(u32 id) const { return find_by(&Station::id, id); }
    [[nodiscard]] const Station* find(const Mac& mac) const { return find_by(&Station::mac, mac); }

    // Calls `deliver` with each station and QP number that the frame is for, and its ICRC if that has been checked.
    // Without a `sender`, it is from the uplink. Returns whether it is for one station, and so for nobody outside.
    template <class Deliver>
    bool route(const roce::Adapter* sender, ConstBytes frame, Deliver&& deliver) const {
        const Mac mac = wire::destination_mac(frame.data());
        const Qpn qpn = wire::peek_dest_qp(frame).value_or(Qpn{});
        if (mac.is_group()) {
            if (qpn == Qpn::multicast) route_multicast(sender, frame, deliver);
            return false;
        }
        const Station* const station = find(mac);
        if (station == nullptr || !reaches(sender, *station)) return false;
        deliver(*station, qpn, wire::KnownIcrc{});
        return true;
    }

private:
    template <class Field>
    const Station* find_by(Field Station::* field, const Field& value) const {
        const Stations& all = stations();
        const auto found = std::ranges::find(all, value, field);
        return found != all.end() ? &*found : nullptr;
    }

    static bool reaches(const roce::Adapter* sender, const Station& station) {
        return station.adapter == sender ||
               (!station.adapter->device.isolated && (sender == nullptr || !sender->device.isolated));
    }

    template <class Deliver>
    void route_multicast(const roce::Adapter* sender, ConstBytes frame, Deliver& deliver) const {
        wire::Packet packet;
        if (wire::parse(frame, packet) != Cause::none) return;
        const ConstBytes payload = packet.payload;
        const u8* const icrc = payload.data() + divide_up(payload.size(), 4) * 4;
        const wire::KnownIcrc known{{packet.ip, icrc}, load<u32>(icrc)};
        for (const Station& station : stations()) {
            if (!reaches(sender, station)) continue;
            for (const Qpn member : station.adapter->members(packet.dest())) deliver(station, member, known);
        }
    }

    Published<Stations> stations_;
    u32 last_id_ = 0;
};

}  // namespace pvroce::pmd

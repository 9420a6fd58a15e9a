// Finds the QPs that a RoCE frame is for. Poll cores use it without a lock.
#pragma once

#include "emu/rm/udp_access.hpp"
#include "emu/roce/adapter.hpp"
#include "emu/wire/packet.hpp"
#include "emu/wire/segments.hpp"

namespace pvroce::pmd {

class Switch {
public:
    struct FdbEntry {
        // Ids outlive a turn, which pointers do not. None is 0.
        u32 id;
        Mac mac;
        roce::Adapter* adapter;
    };
    using Entries = std::vector<FdbEntry>;

    // The caller keeps the result until a grace period has passed.
    [[nodiscard]] std::unique_ptr<const Entries> add(roce::Adapter& adapter) {
        Entries entries = entries_.get();
        entries.push_back({++last_id_, adapter.device.mac, &adapter});
        return entries_.replace(std::move(entries));
    }

    [[nodiscard]] std::unique_ptr<const Entries> remove(const roce::Adapter& adapter) {
        Entries entries = entries_.get();
        std::erase_if(entries, [&adapter](const FdbEntry& entry) { return entry.adapter == &adapter; });
        return entries_.replace(std::move(entries));
    }

    [[nodiscard]] const Entries& entries() const { return entries_.get(); }
    [[nodiscard]] const FdbEntry* find(u32 id) const { return find_by(&FdbEntry::id, id); }
    [[nodiscard]] const FdbEntry* find(const Mac& mac) const { return find_by(&FdbEntry::mac, mac); }

    // Calls `deliver` with each station and QP number that the frame is for, and its ICRC if that has been checked.
    // Without a `sender`, it is from a port. Returns whether it is for one station, and so for nobody outside.
    template <class Deliver>
    bool route(const roce::Adapter* sender, ConstBytes frame, Deliver&& deliver) const {
        const Mac mac = wire::destination_mac(frame.data());
        const Qpn qpn = wire::peek_dest_qp(frame).value_or(Qpn{});
        if (mac.is_group()) {
            if (qpn == Qpn::multicast) route_multicast(sender, frame, deliver);
            return false;
        }
        const FdbEntry* const entry = find(mac);
        if (entry == nullptr || !reaches(sender, frame, *entry, qpn)) return false;
        deliver(*entry, qpn, wire::KnownIcrc{});
        return true;
    }

private:
    template <class Field>
    const FdbEntry* find_by(Field FdbEntry::* field, const Field& value) const {
        const Entries& all = entries();
        const auto found = std::ranges::find(all, value, field);
        return found != all.end() ? &*found : nullptr;
    }

    static bool reaches(const roce::Adapter* sender, ConstBytes frame, const FdbEntry& entry, Qpn qpn) {
        if (sender == nullptr && wire::source_mac(frame.data()) == rm::udp_gateway) {
            const wire::FrameLayout layout{frame.data()};
            return entry.adapter->hears(qpn, layout.source(frame.data()), layout.dest(frame.data()));
        }
        return entry.adapter == sender ||
               (!entry.adapter->device.isolated && (sender == nullptr || !sender->device.isolated));
    }

    template <class Deliver>
    void route_multicast(const roce::Adapter* sender, ConstBytes frame, Deliver& deliver) const {
        wire::Packet packet;
        if (wire::parse(frame, packet) != Cause::none) return;
        const u8* const icrc = packet.icrc_position();
        const wire::KnownIcrc known{{packet.ip, icrc}, load<u32>(icrc)};
        for (const FdbEntry& entry : entries()) {
            for (const Qpn member : entry.adapter->members(packet.dest())) {
                if (reaches(sender, frame, entry, member)) deliver(entry, member, known);
            }
        }
    }

    Published<Entries> entries_;
    u32 last_id_ = 0;
};

}  // namespace pvroce::pmd

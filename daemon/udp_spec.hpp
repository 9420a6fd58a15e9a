// What --udp, --udp-peers and --udp-segmentation ask for, of the daemon or of one run.
#pragma once

#include "emu/base/address.hpp"
#include "emu/base/fail.hpp"

namespace pvroce::daemon {

struct UdpSpec {
    // An empty text, or a wildcard, stands for all of the machine's addresses.
    Result<> set_address(const std::string& text) {
        const bool is_all = text.empty() || text == "0.0.0.0" || text == "::";
        address = is_all ? std::nullopt : Prefix::parse(text);
        address_text = text;
        if (address || is_all) return {};
        return fail(Cause::bad_argument,
                    "--udp={} is wrong: give an IP address of this machine, such as 192.0.2.1, or a prefix that holds "
                    "one, such as 192.0.2.0/24. The port is always 4791",
                    text);
    }

    Result<> set_peers(const std::string& text) {
        const auto parsed = Prefix::parse_list(text);
        if (parsed) return peers = *parsed, Result<>{};
        return fail(Cause::bad_argument,
                    "--udp-peers {} is wrong: give addresses or prefixes joined by +, such as 192.0.2.1+2001:db8::/64",
                    text);
    }

    // The port is bound to this machine's first address in it.
    std::optional<Prefix> address;
    std::string address_text;
    // Empty for all.
    std::vector<Prefix> peers;
    bool uses_segmentation = true;
};

}  // namespace pvroce::daemon

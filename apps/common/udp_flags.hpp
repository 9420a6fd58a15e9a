// --udp, --udp-peers and --udp-segmentation as they were typed, for pvroced or for `pvroce run`.
#pragma once

#include <optional>
#include <string>

namespace pvroce::apps {

struct UdpFlags {
    // It is empty for --udp alone.
    std::optional<std::string> address;
    std::optional<std::string> peers;
    std::optional<std::string> segmentation;
};

}  // namespace pvroce::apps

#include "emu/host/sysfs.hpp"

#include <fstream>

#include "emu/abi/pvrdma/device.hpp"

namespace pvroce::host {
namespace {

std::string hex_groups(ConstBytes bytes) {
    std::string text;
    for (std::size_t at = 0; at < bytes.size(); at += 2)
        text += fmt::format("{}{:04x}", at == 0 ? "" : ":", load_big<u16>(&bytes[at]));
    return text;
}

}  // namespace

Sysfs::Sysfs(const std::string& folder, const Addresses& addresses)
    : folder_{folder}, device_{folder_ / addresses.device().name}, addresses_{addresses} {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
    const std::string guid = hex_groups(bytes_of(addresses.device().mac.guid()));
    put("node_guid", guid);
    put("sys_image_guid", guid);
    put("node_type", "1: CA");
    put("node_desc", "pvroce");
    put("fw_ver", PVROCE_VERSION);
    put("device/vendor", fmt::format("{:#06x}", abi::pci_vendor));
    put("device/device", fmt::format("{:#06x}", abi::pci_device));
    put("device/numa_node", "-1");
    std::filesystem::create_directories(
        device_ / "device/net" / (addresses.interface().empty() ? "lo" : addresses.interface()), ignored);
    update_port();
    put("ports/1/link_layer", "Ethernet");
    put("ports/1/rate", "100 Gb/sec (4X EDR)");
    put("ports/1/lid", "0x0");
    put("ports/1/pkeys/0", "0xffff");
    update_gids();
}

Sysfs::~Sysfs() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
}

void Sysfs::update_port() {
    const bool up = addresses_.device().port_is_up();
    if (std::exchange(port_up_, up) == up) return;
    put("ports/1/state", up ? "4: ACTIVE" : "1: DOWN");
    put("ports/1/phys_state", up ? "5: LinkUp" : "3: Disabled");
}

void Sysfs::update_gids() {
    for (u32 index = 0; const rm::GidEntry& entry : addresses_.device().gids.entries()) {
        const std::string type = fmt::format("ports/1/gid_attrs/types/{}", index);
        const std::string interface = fmt::format("ports/1/gid_attrs/ndevs/{}", index);
        put(fmt::format("ports/1/gids/{}", index++), hex_groups(entry.gid.bytes));
        if (const auto netdev = addresses_.network().find(entry.interface)) {
            put(type, "RoCE v2");
            put(interface, netdev->name);
        } else {
            unlink((device_ / type).c_str());
            unlink((device_ / interface).c_str());
        }
    }
}

// A reader sees the old value or the new, never half of one. Verbs work without these files, so failures are ignored.
void Sysfs::put(const std::string& name, const std::string& value) const {
    std::error_code ignored;
    const std::filesystem::path temporary = folder_.string() + ".draft";
    std::filesystem::create_directories((device_ / name).parent_path(), ignored);
    std::ofstream{temporary} << value << '\n';
    std::filesystem::rename(temporary, device_ / name, ignored);
}

}  // namespace pvroce::host

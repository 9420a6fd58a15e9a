// The files that programs expect under /sys/class/infiniband. The preloaded library redirects their paths to these.
#pragma once

#include <filesystem>

#include "emu/host/addresses.hpp"

namespace pvroce::host {

class Sysfs {
public:
    // `folder` stands for /sys/class/infiniband. It is removed with this object.
    Sysfs(const std::string& folder, const Addresses& addresses);
    Sysfs(const Sysfs&) = delete;
    Sysfs& operator=(const Sysfs&) = delete;
    ~Sysfs();

    void update_gids();
    void update_port();

private:
    void put(const std::string& name, const std::string& value) const;

    std::filesystem::path folder_;
    std::filesystem::path device_;
    const Addresses& addresses_;
    std::optional<bool> port_up_;
};

}  // namespace pvroce::host

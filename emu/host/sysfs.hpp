// The files that programs expect in /sys and /dev/infiniband. The preloaded library redirects their paths to these.
#pragma once

#include <filesystem>
#include <map>

#include "emu/base/runtime_dir.hpp"
#include "emu/host/addresses.hpp"

namespace pvroce::host {

class Sysfs {
public:
    // The files are removed with this object.
    Sysfs(const RuntimeDir& folder, const Addresses& addresses);
    Sysfs(const Sysfs&) = delete;
    Sysfs& operator=(const Sysfs&) = delete;
    ~Sysfs();

    void update_gids();
    void update_port();
    void update_counters();

private:
    void add_pci_function();
    void add_empty_gids() const;
    void remove_all() const;
    static void link(const std::filesystem::path& name, const std::filesystem::path& target);
    void put(const std::string& name, const std::string& value);

    std::filesystem::path root_;
    std::filesystem::path old_class_folder_;
    std::filesystem::path device_;
    const Addresses& addresses_;
    std::size_t gids_shown_ = 0;
    // What each file holds.
    std::map<std::string, std::string> values_;
};

}  // namespace pvroce::host

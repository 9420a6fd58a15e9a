// The folder that holds one daemon's sockets.
#pragma once

#include "emu/base/fd.hpp"

namespace pvroce {

class RuntimeDir {
public:
    static constexpr const char* sysfs_name = "/infiniband";

    // Makes the folder if need be, and refuses one in which another user could replace a socket.
    static Result<RuntimeDir> open();

    [[nodiscard]] const std::string& path() const { return path_; }
    // The lock that the folder's daemon holds. Unlike a socket file, a lock cannot outlive its holder.
    [[nodiscard]] Result<Fd> lock() const;
    [[nodiscard]] std::string log_file() const { return path_ + "/daemon.log"; }
    [[nodiscard]] std::string sysfs() const { return path_ + sysfs_name; }
    [[nodiscard]] std::string host_socket() const { return path_ + "/host.sock"; }
    [[nodiscard]] std::string admin_socket() const { return path_ + "/admin.sock"; }
    [[nodiscard]] std::string vfio_socket(const std::string& vm) const { return path_ + "/" + vm + ".vfio"; }
    [[nodiscard]] std::string net_socket(const std::string& vm) const { return path_ + "/" + vm + ".net"; }

private:
    explicit RuntimeDir(std::string path) : path_{std::move(path)} {}

    std::string path_;
};

}  // namespace pvroce

// The folder that holds one daemon's sockets.
#pragma once

#include "emu/base/fd.hpp"

namespace pvroce {

class RuntimeDir {
public:
    // The host device's files in /sys and /dev are under this folder, by their whole paths.
    static constexpr const char* device_files_name = "/device-files";

    // Makes the folder if need be, and refuses one in which another user could replace a socket.
    static Result<RuntimeDir> open();
    // The same for a client of the daemon. Root may also name another user's folder.
    static Result<RuntimeDir> find();
    // Whether PVROCE_RUNTIME_DIR is set.
    static bool is_named();

    // Only its owner may make files in it, or start a daemon there.
    [[nodiscard]] bool is_own() const { return is_own_; }

    [[nodiscard]] const std::string& path() const { return path_; }
    // The lock that the folder's daemon holds. Unlike a socket file, a lock cannot outlive its holder.
    [[nodiscard]] Result<Fd> lock() const;
    [[nodiscard]] std::string log_file() const { return path_ + "/daemon.log"; }
    [[nodiscard]] std::string device_files() const { return path_ + device_files_name; }
    // Where a library of protocol version 1 or 2 looks for /sys/class/infiniband.
    [[nodiscard]] std::string old_class_folder() const { return path_ + "/infiniband"; }
    [[nodiscard]] std::string host_socket() const { return path_ + "/host.sock"; }
    [[nodiscard]] std::string admin_socket() const { return path_ + "/admin.sock"; }
    [[nodiscard]] std::string vfio_socket(const std::string& vm) const { return path_ + "/" + vm + ".vfio"; }
    [[nodiscard]] std::string net_socket(const std::string& vm) const { return path_ + "/" + vm + ".net"; }

private:
    RuntimeDir(std::string path, bool is_own) : path_{std::move(path)}, is_own_{is_own} {}

    std::string path_;
    bool is_own_;
};

}  // namespace pvroce

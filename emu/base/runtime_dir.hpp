// The folder that holds one daemon's sockets.
#pragma once

#include "emu/base/error.hpp"

namespace pvroce {

class RuntimeDir {
public:
    // Makes the folder if need be, and refuses one in which another user could replace a socket.
    static Result<RuntimeDir> open();

    [[nodiscard]] const std::string& path() const { return path_; }
    [[nodiscard]] std::string lock_file() const { return path_ + "/daemon.lock"; }
    [[nodiscard]] std::string admin_socket() const { return path_ + "/admin.sock"; }
    [[nodiscard]] std::string vfio_socket(const std::string& vm) const { return path_ + "/" + vm + ".vfio"; }
    [[nodiscard]] std::string net_socket(const std::string& vm) const { return path_ + "/" + vm + ".net"; }

private:
    explicit RuntimeDir(std::string path) : path_{std::move(path)} {}

    std::string path_;
};

}  // namespace pvroce

// Runs diod, the 9P file server, for one mount, with the exported folder as its root. Unconfined, diod would follow
// ".." and symbolic links out of the export.
#pragma once

#include "emu/base/fd.hpp"
#include "emu/base/types.hpp"

namespace pvroce::ninep {

struct Export {
    // Absolute, and without links.
    std::string folder;
    bool read_only = false;
};

class Jail {
public:
    // The first argument by which this program is started again, as the process that builds a jail.
    static constexpr std::string_view supervisor_flag = "--keep-jail";

    static Result<Jail> start(const Export& exported);
    static int run_supervisor(const Export& exported);
    // diod's uid inside the jail. As root it would act for any user that a guest names.
    static u32 user() { return geteuid() != 0 ? geteuid() : 1000; }

    Jail(Jail&& other) noexcept : socket_{std::move(other.socket_)}, supervisor_{std::exchange(other.supervisor_, 0)} {}
    Jail& operator=(Jail&&) = delete;
    ~Jail();

    // A stream of 9P messages.
    [[nodiscard]] int socket() const { return socket_.get(); }

private:
    Jail(Fd socket, pid_t supervisor) : socket_{std::move(socket)}, supervisor_{supervisor} {}

    Fd socket_;
    pid_t supervisor_;
};

}  // namespace pvroce::ninep

// A diod for one mount, whose root is the exported folder. diod itself follows ".." and links out of an export.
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
    // Who diod is, inside. As root it would act for any user that a guest names.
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

// A connection to the daemon. Any thread may call through it.
#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "emu/abi/host.hpp"
#include "emu/base/unix_socket.hpp"

namespace pvroce::client {

// A value, or an errno.
template <class T>
using Outcome = tl::expected<T, int>;

// The daemon has gone, or the connection is a forked parent's.
inline constexpr int disconnected = ENODEV;

// What goes with a command beyond its body, and what comes back beyond its reply.
struct Extras {
    ConstBytes tail;
    int fd = -1;
    std::vector<u8> reply_tail;
    std::vector<Fd> reply_fds;
};

class Link {
public:
    Link();
    Link(const Link&) = delete;
    Link& operator=(const Link&) = delete;
    ~Link();

    template <class Body>
    Outcome<typename Body::Reply> call(const Body& body, Extras* extras = nullptr) {
        abi::Response response{};
        Extras none;
        if (const int error = exchange(abi::Request::of(body), response, extras != nullptr ? *extras : none))
            return tl::unexpected{error};
        return load<typename Body::Reply>(response.body.data());
    }

    // Gives an errno or 0.
    template <class Body>
    int status_of(const Body& body) {
        const auto outcome = call(body);
        return outcome ? 0 : outcome.error();
    }

    // An object that went with the daemon counts as destroyed.
    template <class Body>
    int destroy(const Body& body) {
        const int error = status_of(body);
        return error == disconnected ? 0 : error;
    }

    [[nodiscard]] pid_t daemon_pid() const { return peer_pid(socket_); }
    [[nodiscard]] bool has_ended() const;
    // Returns once the daemon has let go of this client's memory.
    void hang_up();

    // Runs in a forked child, after the socket has been closed there.
    std::function<void()> on_fork = [] {};

private:
    int exchange(abi::Request request, abi::Response& response, Extras& extras);
    static void forget_all();

    std::mutex mutex_;
    Fd socket_;
};

}  // namespace pvroce::client

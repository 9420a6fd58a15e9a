// The socket that `pvroce` talks to: a line of JSON in, a line of JSON out.
#pragma once

#include <list>
#include <nlohmann/json_fwd.hpp>

#include "emu/base/buffered_socket.hpp"
#include "emu/base/unix_socket.hpp"

namespace pvroce::pmd {

class AdminServer {
public:
    using Handler = std::function<Result<nlohmann::json>(const nlohmann::json& request)>;

    AdminServer(EventLoop& loop, UnixListener listener, Handler handler);

private:
    void accept();
    [[nodiscard]] std::string answer(ConstBytes line) const;

    EventLoop& loop_;
    UnixListener listener_;
    Handler handler_;
    EventLoop::Watch watch_;
    std::list<std::optional<BufferedSocket>> connections_;
};

}  // namespace pvroce::pmd

// One VM's vfio-user socket. It serves one client at a time, and that client's messages in order.
#pragma once

#include "emu/base/event_loop.hpp"
#include "emu/base/unix_socket.hpp"
#include "emu/vfio/function.hpp"

namespace pvroce::vfio {

class Server {
public:
    Server(EventLoop& loop, Workers& workers, UnixListener listener, const pvrdma::GuestSetup& setup);

    // Takes no more clients, and drops the present one. The server may be destroyed once it is idle.
    void close();
    [[nodiscard]] bool closing() const { return closing_; }
    [[nodiscard]] bool idle() const { return !busy_ && !socket_; }
    [[nodiscard]] bool connected() const { return static_cast<bool>(socket_); }
    Function& function() { return function_; }

private:
    void accept();
    void serve();
    bool read_message();
    void finish(const Result<Payload>& outcome);
    void hang_up();
    void run_on_worker(Task work, Task then);

    EventLoop& loop_;
    Workers& workers_;
    UnixListener listener_;
    EventLoop::Watch listener_watch_;
    Fd socket_;
    std::optional<EventLoop::Watch> socket_watch_;
    Message message_;
    std::size_t received_ = 0;
    // A worker has the function, and the sockets wait.
    bool busy_ = false;
    bool closing_ = false;
    // Shared with posted tasks, which may outlive the server.
    std::shared_ptr<Task> retry_events_;
    Function function_;
};

}  // namespace pvroce::vfio

#include "emu/vfio/server.hpp"

#include "emu/base/log.hpp"

namespace pvroce::vfio {
namespace {

constexpr std::chrono::milliseconds event_retry_interval{2};

}  // namespace

Server::Server(EventLoop& loop, Workers& workers, UnixListener listener, const pvrdma::GuestSetup& setup)
    : loop_{loop},
      workers_{workers},
      listener_{std::move(listener)},
      listener_watch_{loop, listener_.fd(), [this] { accept(); }},
      retry_events_{std::make_shared<Task>([this] { function_.device().events().retry(); })},
      function_{setup, [&loop, weak = std::weak_ptr{retry_events_}] {
                    loop.post_after(event_retry_interval, [weak] {
                        if (const auto retry = weak.lock()) (*retry)();
                    });
                }} {}

void Server::close() {
    closing_ = true;
    listener_watch_.want(false);
    if (socket_ && !busy_) hang_up();
}

void Server::accept() {
    if (busy_) return;
    // The newcomer waits while its dead predecessor is cleared away.
    if (socket_ && has_hung_up(socket_)) return hang_up();
    Fd socket = listener_.accept();
    if (!socket) return;
    if (socket_) {
        return function_.device().refuse(
            fail(Cause::bad_vfio_message, "a second QEMU was turned away: give each VM its own --vm").value());
    }
    socket_ = std::move(socket);
    socket_watch_.emplace(loop_, socket_.get(), [this] { serve(); });
    log::info("{}: QEMU connected", function_.device().device().name);
}

// One message for each call, so that a flood from one VM delays no other.
void Server::serve() {
    if (busy_ || !read_message()) return;
    if (!Function::is_slow(message_)) return finish(function_.handle(message_));
    const auto outcome = std::make_shared<Result<Payload>>();
    run_on_worker([this, outcome] { *outcome = function_.handle(message_); }, [this, outcome] { finish(*outcome); });
}

// Reads no further than the message's end, so that descriptors stay with the message that carried them.
bool Server::read_message() {
    while (true) {
        const Bytes rest = received_ < sizeof(Header) ? writable_bytes_of(message_.header).subspan(received_)
                                                      : Bytes{message_.payload}.subspan(received_ - sizeof(Header));
        if (rest.empty()) return true;
        const ssize_t count = receive_message(socket_.get(), rest, message_.fds);
        if (count < 0 && errno == EAGAIN) return false;
        if (count <= 0) break;
        received_ += static_cast<std::size_t>(count);
        const u32 size = received_ >= sizeof(Header) ? message_.header.size : sizeof(Header);
        if (size < sizeof(Header) || size > largest_message || message_.fds.size() > max_message_fds) {
            function_.device().refuse(fail(Cause::bad_vfio_message,
                                           "a vfio-user message claims {} bytes and has {} descriptors", size,
                                           message_.fds.size())
                                          .value());
            break;
        }
        message_.payload.resize(size - sizeof(Header));
    }
    hang_up();
    return false;
}

void Server::finish(const Result<Payload>& outcome) {
    Header header = message_.header;
    message_.fds.clear();
    received_ = 0;
    if (closing_) return hang_up();
    if ((header.flags & Header::no_reply) != 0) return;
    Payload reply(sizeof header);
    if (outcome) reply.insert(reply.end(), outcome->begin(), outcome->end());
    header.size = static_cast<u32>(reply.size());
    header.flags = Header::reply | (outcome ? 0 : Header::failed);
    header.error = outcome ? 0 : static_cast<u32>(outcome.error().code);
    store(reply.data(), header);
    // A client whose socket is full of unread replies has stopped working.
    const int fd = function_.reply_fd();
    if (!send_message(socket_.get(), reply, {&fd, fd >= 0 ? 1U : 0U})) hang_up();
}

void Server::hang_up() {
    socket_watch_.reset();
    socket_ = {};
    message_ = {};
    received_ = 0;
    run_on_worker([this] { function_.disconnect(); },
                  [this] { log::info("{}: QEMU left, and the device was reset", function_.device().device().name); });
}

void Server::run_on_worker(Task work, Task then) {
    const auto pause = [this](bool paused) {
        busy_ = paused;
        listener_watch_.want(!paused && !closing_);
        if (socket_watch_) socket_watch_->want(!paused);
    };
    pause(true);
    workers_.run(std::move(work), [pause, then = std::move(then)] {
        pause(false);
        then();
    });
}

}  // namespace pvroce::vfio

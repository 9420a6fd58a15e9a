#include "client/link.hpp"

#include <sys/socket.h>

#include <set>

#include "emu/base/runtime_dir.hpp"

namespace pvroce::client {
namespace {

constinit std::mutex links_mutex;

// Never destroyed, because other threads may still be running when the program exits.
std::set<Link*>& all_links() {
    static auto* const links = new std::set<Link*>;
    return *links;
}

// A thread that was cancelled between a request and its reply would leave the reply for the next caller.
class NoCancellation {
public:
    NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_); }
    NoCancellation(const NoCancellation&) = delete;
    NoCancellation& operator=(const NoCancellation&) = delete;
    ~NoCancellation() { pthread_setcancelstate(previous_, nullptr); }

private:
    int previous_ = 0;
};

}  // namespace

Link::Link() {
    [[maybe_unused]] static const int registered =
        pthread_atfork([] { links_mutex.lock(); }, [] { links_mutex.unlock(); }, forget_all);
    const NoCancellation guard;
    const std::lock_guard lock{links_mutex};
    all_links().insert(this);
    auto socket = RuntimeDir::open().and_then(
        [](const RuntimeDir& folder) { return connect_unix(folder.host_socket(), SOCK_SEQPACKET); });
    if (socket) socket_ = std::move(*socket);
}

Link::~Link() {
    const NoCancellation guard;
    const std::lock_guard lock{links_mutex};
    all_links().erase(this);
    socket_ = {};
}

// A child that kept the sockets could act for its parent, and would hide the parent's death.
void Link::forget_all() {
    for (Link* const link : all_links()) {
        link->socket_ = {};
        link->on_fork();
    }
    links_mutex.unlock();
}

int Link::exchange(abi::Request request, abi::Response& response, Extras& extras) {
    if (!socket_) return disconnected;
    request.tag = abi::host::protocol;
    std::vector<u8> message(sizeof request + extras.tail.size());
    store(message.data(), request);
    std::ranges::copy(extras.tail, message.begin() + sizeof request);

    const NoCancellation guard;
    const std::lock_guard lock{mutex_};
    if (!send_message(socket_.get(), message, {&extras.fd, extras.fd >= 0 ? 1U : 0U})) return disconnected;
    message.resize(sizeof response + abi::host::longest_tail);
    const ssize_t size = receive_message(socket_.get(), message, extras.reply_fds);
    if (size < static_cast<ssize_t>(sizeof response)) return disconnected;
    response = load<abi::Response>(message.data());
    extras.reply_tail.assign(message.begin() + sizeof response, message.begin() + size);
    return response.error;
}

bool Link::has_ended() const {
    const NoCancellation guard;
    return !socket_ || has_hung_up(socket_);
}

void Link::hang_up() {
    if (!socket_) return;
    const NoCancellation guard;
    shutdown(socket_.get(), SHUT_WR);
    char byte = 0;
    TEMP_FAILURE_RETRY(recv(socket_.get(), &byte, 1, 0));
    socket_ = {};
}

}  // namespace pvroce::client

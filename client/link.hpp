// A connection to the daemon. Any thread may call through it.
#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "client/descriptor.hpp"
#include "emu/abi/host/protocol.hpp"
#include "emu/base/unix_socket.hpp"

namespace pvroce::client {

// A value, or an errno.
template <class T>
using Outcome = tl::expected<T, int>;

// The daemon has gone, the program has closed the connection, or it is a forked parent's.
inline constexpr int disconnected = ENODEV;

// What goes with a command beyond its body, and what comes back beyond its reply.
struct Extras {
    ConstBytes tail;
    int fd = -1;
    std::vector<u8> reply_tail;
    std::vector<Fd> reply_fds;
};

struct LinkHandlers {
    // Runs in a forked child, after the socket has been closed there.
    std::function<void()> on_fork = [] {};
    // Runs whenever a call finds that the program has closed the socket, or that the link has been abandoned.
    std::function<void()> on_loss = [] {};
};

class Link {
public:
    explicit Link(LinkHandlers handlers);
    Link() : Link{LinkHandlers{}} {}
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
        const int error = is_inherited() ? disconnected : status_of(body);
        return error == disconnected ? 0 : error;
    }

    // Sends a request, and waits neither for the daemon nor for other callers. Returns whether it could. `on_answer`
    // may be empty. It is run by a later call, or by collect_answers(), and must not use the link.
    using AnswerHandler = std::function<void(const abi::Response&, const std::vector<Fd>&)>;
    bool ask(const abi::Request& request, ConstBytes tail, AnswerHandler on_answer);
    // Takes the answers that have come, without waiting.
    void collect_answers();

    // Has the daemon pass `text` on to the user. It waits neither for the daemon nor for other callers.
    void explain(std::string_view text);

    [[nodiscard]] pid_t daemon_pid() const { return daemon_pid_; }
    // Whether this process is a child of the one that connected.
    [[nodiscard]] bool is_inherited() const;
    // For posts and polls, which cannot afford the system call of is_inherited().
    void check_not_forked() const {
        if (generation_ != fork_generation) report_use_after_fork();
    }
    [[nodiscard]] bool has_ended() const;
    // Has the daemon end the connection, while other threads may still be calling.
    void abandon();
    // Returns once the daemon has let go of this client's memory.
    void hang_up();

private:
    int exchange(const abi::Request& request, abi::Response& response, Extras& extras);
    // For an answer to ask(). The caller holds `mutex_`. Returns false if the connection has ended.
    static bool receive_answer(int socket, const AnswerHandler& on_answer);
    // Gives -1 if there is none.
    [[nodiscard]] int usable_socket() const;
    // Gives `disconnected`.
    [[nodiscard]] int await_end() const;
    static void forget_all();
    [[gnu::cold]] static void report_use_after_fork();

    LinkHandlers handlers_;
    pid_t process_ = getpid();
    u32 generation_ = fork_generation;
    pid_t daemon_pid_ = 0;
    bool connected_ = false;
    std::atomic<bool> abandoned_{false};
    // Held from a request until its reply.
    std::mutex mutex_;
    // Held only while sending. It guards the list of the answers to ask() that are still to come, oldest first.
    std::mutex send_mutex_;
    std::vector<AnswerHandler> unanswered_;
    Descriptor socket_;
};

}  // namespace pvroce::client

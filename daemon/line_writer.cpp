#include "daemon/line_writer.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <thread>

#include "emu/base/fd.hpp"

namespace pvroce::daemon {
namespace {

mode_t type_of(int fd) {
    struct stat status{};
    return fstat(fd, &status) == 0 ? status.st_mode & S_IFMT : 0;
}

// An open file of our own, so that O_NONBLOCK affects nobody else. Another user's pipe or terminal refuses this.
Fd reopen_nonblocking(int fd) {
    if (type_of(fd) != S_IFIFO && isatty(fd) == 0) return {};
    const std::string path = "/proc/self/fd/" + std::to_string(fd);
    return Fd{open(path.c_str(), O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)};
}

// Whole lines if they fit, because a pipe keeps a write of this size apart from those of other processes.
std::string_view first_piece(std::string_view text) {
    text = text.substr(0, PIPE_BUF);
    const std::size_t last_newline = text.rfind('\n');
    return last_newline != std::string_view::npos ? text.substr(0, last_newline + 1) : text;
}

}  // namespace

class LineWriter::Backlog {
public:
    Backlog(int fd, std::size_t limit)
        : fd_{fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)},
          nonblocking_{reopen_nonblocking(fd)},
          is_socket_{type_of(fd) == S_IFSOCK},
          limit_{limit} {}

    void add(std::string_view lines) {
        const std::lock_guard lock{mutex_};
        // While the reader keeps up, a line is written before this call returns, and so a crash cannot lose it.
        if (is_idle()) lines.remove_prefix(try_write(lines));
        if (lines.empty()) return;
        if (lost_lines_ != 0 || waiting_.size() + lines.size() > limit_) {
            lost_lines_ += static_cast<u64>(std::ranges::count(lines, '\n'));
        } else {
            waiting_ += lines;
        }
        changed_.notify_all();
    }

    bool flush(Duration timeout) {
        std::unique_lock lock{mutex_};
        while (!is_idle()) {
            const u64 before = pieces_written_;
            if (!changed_.wait_for(lock, timeout, [&] { return is_idle() || pieces_written_ != before; })) return false;
        }
        return true;
    }

    void close() {
        const std::lock_guard lock{mutex_};
        closed_ = true;
        changed_.notify_all();
    }

    // The thread that does the waiting.
    void run() {
        std::unique_lock lock{mutex_};
        for (;;) {
            changed_.wait(lock, [this] { return closed_ || !is_idle(); });
            if (is_idle()) return;
            std::string taken = std::exchange(waiting_, {});
            if (const u64 lost = std::exchange(lost_lines_, 0)) {
                taken += "pvroced: " + std::to_string(lost) +
                         " line(s) of the log were lost here, because it was not being read\n";
            }
            is_writing_ = true;
            for (std::string_view rest = taken; !rest.empty();) {
                lock.unlock();
                rest.remove_prefix(write_and_wait(first_piece(rest)));
                lock.lock();
                ++pieces_written_;
                changed_.notify_all();
            }
            is_writing_ = false;
            changed_.notify_all();
        }
    }

private:
    [[nodiscard]] bool is_idle() const { return !is_writing_ && waiting_.empty() && lost_lines_ == 0; }

    // Both give how many bytes were written, or can be dropped because the reader has gone.
    [[nodiscard]] std::size_t try_write(std::string_view text) const {
        ssize_t size = 0;
        if (is_socket_) size = send(fd_.get(), text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
        if (nonblocking_) size = ::write(nonblocking_.get(), text.data(), text.size());
        return static_cast<std::size_t>(std::max<ssize_t>(size, 0));
    }

    [[nodiscard]] std::size_t write_and_wait(std::string_view text) const {
        for (;;) {
            const ssize_t size = ::write(fd_.get(), text.data(), text.size());
            if (size > 0) return static_cast<std::size_t>(size);
            // The reader has gone.
            if (size == 0 || (errno != EAGAIN && errno != EINTR)) return text.size();
            pollfd room{fd_.get(), POLLOUT, 0};
            poll(&room, 1, -1);
        }
    }

    const Fd fd_;
    const Fd nonblocking_;
    const bool is_socket_;
    const std::size_t limit_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::string waiting_;
    // These lines came after all that is waiting, so the note of their loss goes last.
    u64 lost_lines_ = 0;
    u64 pieces_written_ = 0;
    bool is_writing_ = false;
    bool closed_ = false;
};

LineWriter::LineWriter(int fd, std::size_t backlog_limit) : backlog_{std::make_shared<Backlog>(fd, backlog_limit)} {
    // The thread must take no signal that the program means to read from a descriptor.
    sigset_t all;
    sigset_t usual;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    std::thread{[backlog = backlog_] {
        pthread_setname_np(pthread_self(), "pvroce-log");
        backlog->run();
    }}.detach();
    pthread_sigmask(SIG_SETMASK, &usual, nullptr);
}

LineWriter::~LineWriter() { backlog_->close(); }

void LineWriter::write(std::string_view lines) { backlog_->add(lines); }

bool LineWriter::flush(Duration timeout) { return backlog_->flush(timeout); }

void never_wait_for_stderr() {
    constexpr std::size_t backlog_limit = std::size_t{4} << 20;
    // A file has no reader to wait for.
    const mode_t type = type_of(STDERR_FILENO);
    if (type != S_IFIFO && type != S_IFSOCK && isatty(STDERR_FILENO) == 0) return;
    // Never destroyed, because other threads may write while the process exits.
    static auto* const writer = new LineWriter{STDERR_FILENO, backlog_limit};
    const auto write = [](void*, const char* text, std::size_t size) {
        writer->write({text, size});
        return static_cast<ssize_t>(size);
    };
    FILE* const stream = fopencookie(nullptr, "w", {.write = write});
    if (stream == nullptr) return;
    (void)setvbuf(stream, nullptr, _IOLBF, BUFSIZ);
    // glibc allows this assignment.
    stderr = stream;
    (void)std::atexit([] {
        (void)std::fflush(stderr);
        writer->flush(std::chrono::seconds{2});
    });
}

}  // namespace pvroce::daemon

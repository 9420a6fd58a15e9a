// Checked streams between processes, of which one is stopped, killed, absent or corrupt. test_direct.py runs it.
//   interruptions moments FIRST_SEED COUNT    one end is stopped or killed, and the other takes its memory back
//   interruptions scribble FIRST_SEED COUNT   one end writes random bytes over the rings that it shares
//   interruptions absent asleep|stopped       the receiver does not poll
//   interruptions stream FILE                 nothing goes wrong, until the file exists
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <functional>
#include <iostream>

#include "tests/verbs/checked_stream.hpp"

namespace checked {
namespace {

// A process that takes this long has hung.
constexpr unsigned hang_seconds = 120;

// Shared by the processes of one trial.
struct Board {
    std::array<Progress, 2> progress;
    std::array<Progress, 2> other_progress;
    std::atomic<bool> is_disturbed;
    std::atomic<bool> is_over;
    std::atomic<bool> was_linked;
};

struct Trial {
    Trial() { require(&board != MAP_FAILED, "there is no memory"); }
    Trial(const Trial&) = delete;
    Trial& operator=(const Trial&) = delete;
    ~Trial() { munmap(&board, sizeof board); }

    Board& board =
        *static_cast<Board*>(mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

// The ends are siblings, because Yama would let a parent reach its child.
class Child {
public:
    explicit Child(const std::function<void(ibv_pd*)>& work) : pid_{fork()} {
        require(pid_ >= 0, "fork failed");
        if (pid_ != 0) return;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(hang_seconds);
        try {
            const auto context = open_first_device();
            work(own(ibv_alloc_pd(context.get()), ibv_dealloc_pd).get());
        } catch (const std::exception& error) {
            std::cerr << "interruptions: " << error.what() << '\n';
            _exit(1);
        }
        _exit(0);
    }
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;
    ~Child() {
        if (pid_ > 0 && kill(pid_, SIGKILL) == 0) waitpid(pid_, nullptr, 0);
    }

    [[nodiscard]] pid_t pid() const { return pid_; }

    // `expected` is a status of waitpid().
    void await_end(const std::string& name, int expected = 0) {
        int status = -1;
        waitpid(std::exchange(pid_, 0), &status, 0);
        require(status == expected, name + (status == SIGALRM ? " hung" : " ended with " + std::to_string(status)));
    }

private:
    pid_t pid_;
};

// As ps shows it.
char state_of(pid_t process) {
    std::string line;
    std::getline(std::ifstream{"/proc/" + std::to_string(process) + "/stat"}, line);
    return line.at(line.rfind(')') + 2);
}

bool has_ended(pid_t process) { return state_of(process) == 'Z'; }

std::vector<std::span<uint8_t>> writable_links() {
    std::vector<std::span<uint8_t>> links;
    std::ifstream maps{"/proc/self/maps"};
    for (std::string line; std::getline(maps, line);) {
        if (line.find("pvroce-link") == std::string::npos || line.at(line.find(' ') + 2) != 'w') continue;
        const uintptr_t start = std::stoull(line, nullptr, 16);
        const uintptr_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
        links.emplace_back(reinterpret_cast<uint8_t*>(start), end - start);  // NOLINT(performance-no-int-to-ptr)
    }
    return links;
}

void turn_for(Stream& stream, std::chrono::microseconds time) {
    for (const auto end = std::chrono::steady_clock::now() + time; std::chrono::steady_clock::now() < end;)
        stream.turn();
}

// A timer interrupts any instruction, whereas another process on the same CPU could act only when this one yields.
void signal_self_after(int signal, std::chrono::nanoseconds delay) {
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = signal;
    timer_t timer{};
    const itimerspec when{{}, {0, delay.count() + 1}};
    require(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0 && timer_settime(timer, 0, &when, nullptr) == 0,
            "there is no timer");
}

class Moment {
public:
    explicit Moment(uint32_t seed) : seed_{seed} {}

    // Gives whether the two ends had shared a ring.
    bool run() {
        Child victim{[this](ibv_pd* pd) { be_victim(pd); }};
        Child survivor{[this, &victim](ibv_pd* pd) { survive(pd, victim.pid()); }};
        survivor.await_end("the survivor");
        victim.await_end("the victim", signal_ == SIGKILL ? SIGKILL : 0);
        return board_.was_linked;
    }

private:
    enum class Timing : uint8_t {
        // The survivor sends the signal and withdraws at once, so the victim may still be in a system call.
        racing,
        in_traffic,
        // The victim is withdrawing its own memory.
        in_withdrawal,
    };

    void be_victim(ibv_pd* pd) {
        Stream stream{pd, channels_.end(0), seed_, 0, board_.progress};
        stream.may_fail = &board_.is_disturbed;
        while (!board_.is_disturbed) stream.turn();
        if (timing_ != Timing::racing) signal_self_after(signal_, delay_);
        if (timing_ == Timing::in_withdrawal) stream.withdraw(victims_way_);
        while (!board_.is_over) stream.turn();
        if (!stream.is_withdrawn()) stream.withdraw(victims_way_);
        stream.check_peers_successes();
        stream.check_canary();
    }

    void survive(ibv_pd* pd, pid_t victim) {
        Stream stream{pd, channels_.end(1), seed_, 1, board_.progress};
        stream.may_fail = &board_.is_disturbed;
        while (stream.received() < warm_up_) stream.turn();
        board_.was_linked = !writable_links().empty();
        board_.is_disturbed = true;
        if (timing_ == Timing::racing) {
            turn_for(stream, std::chrono::duration_cast<std::chrono::microseconds>(delay_));
            kill(victim, signal_);
        } else {
            while (state_of(victim) != 'T' && !has_ended(victim)) stream.turn();
            turn_for(stream, lingering_);
        }
        stream.withdraw(survivors_way_);
        kill(victim, SIGCONT);
        // By then the victim has finished the call that was interrupted, and has made new ones.
        const uint64_t turns = board_.progress[0].turns + 3;
        while (board_.progress[0].turns < turns && !has_ended(victim)) stream.turn();
        turn_for(stream, lingering_);
        board_.is_over = true;
        while (!has_ended(victim)) usleep(200);
        stream.turn();
        stream.check_peers_successes();
        stream.check_canary();
    }

    uint32_t below(uint32_t limit) { return random_() % limit; }

    uint32_t seed_;
    std::mt19937 random_{seed_};
    int signal_ = below(3) == 0 ? SIGKILL : SIGSTOP;
    Timing timing_ =
        std::array{Timing::racing, Timing::in_traffic, Timing::in_traffic, Timing::in_withdrawal}[below(4)];
    Withdrawal survivors_way_ = static_cast<Withdrawal>(below(3));
    Withdrawal victims_way_ = static_cast<Withdrawal>(below(3));
    // Some moments come while the pair is still being given its path.
    uint64_t warm_up_ = below(8) == 0 ? below(20) : 200 + below(200);
    std::chrono::nanoseconds delay_{below(500'000)};
    std::chrono::microseconds lingering_{below(2) * below(2000)};
    Trial trial_;
    Board& board_ = trial_.board;
    ChannelPair channels_;
};

// Indices and headers are a small part of a ring's memory, so most of the damage is aimed near the starts of things.
void scribble_over(std::span<uint8_t> link, std::mt19937& random) {
    const size_t reach = std::min(link.size(), size_t{256} << random() % 16);
    const size_t start = random() % reach & ~size_t{random() % 2 == 0 ? 63U : 0U};
    const size_t length = std::min(link.size() - start, size_t{1} << random() % (random() % 8 == 0 ? 20 : 4));
    for (uint8_t& byte : link.subspan(start, length)) byte = static_cast<uint8_t>(random());
}

void scribble(uint32_t seed) {
    const Trial trial;
    Board& board = trial.board;
    const ChannelPair bad;
    const ChannelPair good;
    // It may crash or hang in its own library, so its end is not looked at.
    const Child scribbler{[&](ibv_pd* pd) {
        Stream stream{pd, bad.end(0), seed, 0, board.progress};
        while (stream.received() < 200 || writable_links().empty()) stream.turn();
        stream.trusts_peer = false;
        for (std::mt19937 random{seed};; stream.turn()) {
            for (const auto link : writable_links()) scribble_over(link, random);
            board.is_disturbed = true;
        }
    }};
    Child bystander{[&](ibv_pd* pd) {
        Stream stream{pd, good.end(0), seed + 1, 0, board.other_progress};
        stream.may_fail = &board.is_over;
        while (!board.is_over) stream.turn();
    }};
    Child peer{[&](ibv_pd* pd) {
        Stream spoilt{pd, bad.end(1), seed, 1, board.progress};
        Stream sound{pd, good.end(1), seed + 1, 1, board.other_progress};
        spoilt.trusts_peer = false;
        const auto go_on = [&](uint64_t steps) {
            for (const uint64_t end = sound.sent() + steps; sound.sent() < end; sound.turn()) spoilt.turn();
        };
        while (!board.is_disturbed) go_on(1);
        go_on(400);
        spoilt.withdraw(seed % 2 == 0 ? Withdrawal::deregister : Withdrawal::destroy);
        go_on(100);
        spoilt.check_canary();
        board.is_over = true;
    }};
    peer.await_end("the scribbler's peer");
    bystander.await_end("the bystander");
}

// The first absence is on a new connection, and the others on a busy one.
void be_absent(bool stops) {
    constexpr uint64_t rounds = 6;
    constexpr uint64_t busy_steps = 300;
    const Trial trial;
    const ChannelPair channels;
    const auto play = [&](ibv_pd* pd, uint32_t side, const std::function<void(Stream&)>& absence) {
        Stream stream{pd, channels.end(side), 1, side, trial.board.progress};
        stream.limit = 0;
        for (uint64_t round = 1; round <= rounds; ++round) {
            channels.end(side).meet();
            absence(stream);
            stream.limit += busy_steps;
            const uint64_t due = round * (busy_steps + (side == 0 ? Stream::depth : 0));
            while (stream.sent() < stream.limit || stream.received() < due) stream.turn();
        }
        channels.end(side).meet();
    };
    Child receiver{[&](ibv_pd* pd) {
        play(pd, 0, [&](Stream&) {
            if (stops) raise(SIGSTOP);
            channels.end(0).meet();
        });
    }};
    Child sender{[&](ibv_pd* pd) {
        play(pd, 1, [&](Stream& stream) {
            while (stops && state_of(receiver.pid()) != 'T') usleep(200);
            for (stream.limit += Stream::depth; stream.sent() < stream.limit;) stream.turn();
            kill(receiver.pid(), SIGCONT);
            channels.end(1).meet();
        });
    }};
    sender.await_end("the sender");
    receiver.await_end("the receiver");
}

void stream_until(const std::string& file) {
    const Trial trial;
    const ChannelPair channels;
    const auto play = [&](ibv_pd* pd, uint32_t side) {
        Stream stream{pd, channels.end(side), 1, side, trial.board.progress};
        stream.may_fail = &trial.board.is_over;
        while (access(file.c_str(), F_OK) != 0) {
            for (const uint64_t end = stream.sent() + 100; stream.sent() < end && !trial.board.is_over;) stream.turn();
            alarm(hang_seconds);
        }
        trial.board.is_over = true;
    };
    Child one{[&](ibv_pd* pd) { play(pd, 0); }};
    Child other{[&](ibv_pd* pd) { play(pd, 1); }};
    one.await_end("one end");
    other.await_end("the other end");
}

std::string perform(const std::vector<std::string>& words) {
    require(words.size() >= 2, "the first lines of interruptions.cpp give the arguments");
    const std::string& mode = words[0];
    // The children inherit it.
    Stream::table();
    if (mode == "absent" || mode == "stream") {
        mode == "absent" ? be_absent(words[1] == "stopped") : stream_until(words[1]);
        return "every byte right";
    }
    require(mode == "moments" || mode == "scribble", "the mode is unknown");
    const auto first = static_cast<uint32_t>(std::stoul(words[1]));
    const auto count = static_cast<uint32_t>(std::stoul(words.at(2)));
    uint32_t linked = 0;
    for (uint32_t seed = first; seed < first + count; ++seed) {
        try {
            if (mode == "scribble") scribble(seed);
            if (mode == "scribble" || Moment{seed}.run()) ++linked;
        } catch (const std::exception& error) {
            throw std::runtime_error{"seed " + std::to_string(seed) + ": " + error.what()};
        }
    }
    return std::to_string(count) + " passed, " + std::to_string(linked) + " with a shared ring";
}

}  // namespace
}  // namespace checked

int main(int count, char** arguments) {
    try {
        std::cout << checked::perform({arguments + 1, arguments + count}) << '\n';
        return 0;
    } catch (const std::exception& error) {
        std::cerr << "interruptions: " << error.what() << '\n';
        return 1;
    }
}

#include "daemon/admin/run_explanations.hpp"

#include <sys/socket.h>

#include "emu/base/text.hpp"

namespace pvroce::daemon {
namespace {

constexpr std::chrono::seconds repeats_interval{10};

// Lines are of one kind if they differ only in pids, QP numbers, and what is given in hexadecimal, such as addresses.
std::string kind_of(std::string_view line) {
    std::string kind;
    while (!line.empty()) {
        kind += line[0];
        line.remove_prefix(1);
        if (kind.ends_with('[') || kind.ends_with("QP ") || kind.ends_with("0x"))
            line.remove_prefix(
                std::min(line.find_first_not_of(kind.back() == 'x' ? "0123456789abcdef" : "0123456789"), line.size()));
    }
    return kind;
}

}  // namespace

RunExplanations::RunExplanations(EventLoop& loop, diag::IncidentRouter& router, u32 run, Fd socket)
    : router_{router}, run_{run}, socket_{std::move(socket)}, repeats_timer_{loop, [this] { tell_repeats(); }} {
    router_.runs[run] = [this](const std::string& line) { tell(line); };
}

RunExplanations::~RunExplanations() {
    router_.catch_up();
    router_.runs.erase(run_);
    tell_repeats();
    if (left_out_ != 0) (void)write("at least " + std::to_string(left_out_) + " more explanations were left out");
}

void RunExplanations::tell(const std::string& line) {
    const std::string kind = kind_of(line);
    if (const auto found = told_.find(kind); found != told_.end()) {
        found->second = {line, found->second.count + 1};
    } else if (limit_.allow() && write(line)) {
        told_.try_emplace(kind);
    } else {
        ++left_out_;
    }
    if (!repeats_timer_.running()) repeats_timer_.start(repeats_interval);
}

// A kind that has not come again is forgotten, so that it is told at once if it ever does.
void RunExplanations::tell_repeats() {
    std::erase_if(told_, [](const auto& entry) { return entry.second.count == 0; });
    for (auto& [kind, repeats] : told_) {
        const u64 count = std::exchange(repeats.count, 0);
        if (!write(fmt::format("{} ({} more like this)", repeats.latest, count))) left_out_ += count;
    }
    if (!told_.empty()) repeats_timer_.start(repeats_interval);
}

bool RunExplanations::write(const std::string& line) const {
    const std::string text = printable(line);
    return send(socket_.get(), text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

}  // namespace pvroce::daemon

// The explanations for one `pvroce run`, on their way to it as lines on a socket. For the control thread.
#pragma once

#include <sys/socket.h>

#include "emu/base/fd.hpp"
#include "emu/base/rate_limit.hpp"
#include "emu/base/text.hpp"
#include "emu/diag/incident_router.hpp"

namespace pvroce::daemon {

class RunExplanations {
public:
    RunExplanations(diag::IncidentRouter& router, u32 run, Fd socket)
        : router_{router}, run_{run}, socket_{std::move(socket)} {
        router_.runs[run] = [this](const std::string& line) {
            if (!limit_.allow() || !write(line)) ++left_out_;
        };
    }
    RunExplanations(const RunExplanations&) = delete;
    RunExplanations& operator=(const RunExplanations&) = delete;
    ~RunExplanations() {
        router_.catch_up();
        router_.runs.erase(run_);
        if (left_out_ != 0) (void)write("at least " + std::to_string(left_out_) + " more explanations were left out");
    }

private:
    [[nodiscard]] bool write(const std::string& line) const {
        const std::string text = printable(line);
        return send(socket_.get(), text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
    }

    diag::IncidentRouter& router_;
    u32 run_;
    Fd socket_;
    RateLimit limit_;
    u64 left_out_ = 0;
};

}  // namespace pvroce::daemon

// The fault, the capture, the use of the UDP port and the explanations of one `pvroce run`.
#pragma once

#include <atomic>
#include <thread>

#include "apps/pvroce/admin_client.hpp"
#include "apps/pvroce/capture_writer.hpp"
#include "apps/pvroce/commands.hpp"

namespace pvroce::apps {

class RunInstruments {
public:
    // Puts them in force for the processes that this one starts from now on.
    Result<> begin(const RuntimeDir& folder, const RunOptions& options);
    // After the fork, because it starts threads.
    void start_writing();
    // Returns when the capture is complete, and every explanation is printed. If the run lingers, its fault and its UDP
    // port last for as long as any process has lease() open.
    Result<> end(bool lingers);
    [[nodiscard]] std::optional<int> lease() const { return daemon_ ? std::optional{daemon_->fd()} : std::nullopt; }

private:
    std::optional<AdminClient> daemon_;
    std::optional<CaptureWriter> writer_;
    std::jthread writing_;
    Fd explanations_;
    std::atomic<bool> is_ending_{false};
    std::jthread explaining_;
};

}  // namespace pvroce::apps

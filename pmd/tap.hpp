// The host device's companion: a kernel interface on the switch. It goes when the daemon does.
#pragma once

#include "emu/base/event_loop.hpp"
#include "pmd/bridge.hpp"

namespace pvroce::pmd {

class Tap final : public Bridge::Port {
public:
    static Result<std::unique_ptr<Tap>> create(const std::string& name, EventLoop& loop, Bridge& bridge,
                                               rm::Device& device);

    bool send(ConstBytes frame) override;

private:
    Tap(Fd fd, EventLoop& loop, Bridge& bridge, rm::Device& device);
    void receive();

    Fd fd_;
    EventLoop::Watch watch_;
};

}  // namespace pvroce::pmd

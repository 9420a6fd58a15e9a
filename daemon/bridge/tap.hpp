// The host device's paired netdev under --tap: a kernel interface on the switch. It goes when the daemon does.
#pragma once

#include "daemon/bridge/bridge.hpp"
#include "emu/base/event_loop.hpp"
#include "emu/net/network.hpp"

namespace pvroce::daemon {

struct TapSetup {
    std::string name;
    // The switch tags the tap's frames with this VLAN, and gives the tap frames of no other.
    u16 vlan = wire::no_vlan;
    // Zero leaves the kernel's default.
    u32 mtu = 0;
};

class Tap final : public Bridge::Port {
public:
    static Result<std::unique_ptr<Tap>> create(const TapSetup& setup, const net::Network& network, EventLoop& loop,
                                               Bridge& bridge, rm::Device& device);

    bool send(ConstBytes frame) override;

private:
    Tap(Fd fd, u16 vlan, EventLoop& loop, Bridge& bridge, rm::Device& device);
    void receive();

    Fd fd_;
    u16 vlan_;
    EventLoop::Watch watch_;
};

}  // namespace pvroce::daemon

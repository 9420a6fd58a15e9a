// Passes on the card's async events and the state of its port, and notices when it goes. It runs on the attendant.
#pragma once

#include "emu/offload/poller.hpp"

namespace pvroce::offload {

class CardWatch {
public:
    explicit CardWatch(Poller& poller) : poller_{poller}, site_{poller.site}, largest_mtu_{site_.device.mtu} {}

    // Returns false once the card has gone.
    bool look();

private:
    void pass_on(ibv_async_event& event);
    void follow_port(const ibv_port_attr& port);
    void let_go();

    Poller& poller_;
    Site& site_;
    u32 largest_mtu_;
};

}  // namespace pvroce::offload

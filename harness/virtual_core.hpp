// A poll core on the caller's thread and on virtual time. It runs the daemon's own transport.
#pragma once

#include "emu/roce/engine.hpp"
#include "harness/guest_driver.hpp"

namespace pvroce::harness {

class VirtualCore : public rm::Cores, public roce::Platform {
public:
    [[nodiscard]] u32 count() const override { return 1; }
    void run_on(u32 core, const std::function<void()>& work) override;
    bool synchronize_with(rm::CoreSet /*needed*/) override { return true; }
    void watch(rm::Context& client, u32 /*core*/) override { clients_.push_back(&client); }
    void unwatch(rm::Context& client, u32 /*core*/) override { std::erase(clients_, &client); }
    void wake(u32 /*core*/) override {}
    void report(const diag::Incident& /*incident*/) override {}

    Time now{};
    rm::GidClaims claims;
    roce::Engine engine{*this};
    const std::array<roce::Engine*, 1> engines{&engine};
    // By the last byte of their MACs.
    std::array<roce::Adapter*, 256> adapters{};

protected:
    void begin_turn();
    // The frames last until the next call.
    std::span<const roce::TxBatch::Frame> transmit();
    // The frame stays put until engine.end_receiving().
    void receive(ConstBytes frame);

private:
    // The thread that makes it is its core for as long as it lasts.
    rm::OnCore on_core_{0};
    std::vector<rm::Context*> clients_;
    roce::TxBatch tx_batch_;
    std::vector<std::array<u8, wire::buffer_size>> buffers_{roce::TxBatch::capacity};
    std::array<u8*, roce::TxBatch::capacity> frames_{};
};

// A guest with GIDs 192.0.2.N, 2001:db8::N and fe80::N at indices 0, 1 and 2.
class VirtualNode {
public:
    VirtualNode(VirtualCore& core, u8 number, u64 ram, bool mapped_doorbells = false);

    // Boots the driver, as after a reset.
    void start();
    [[nodiscard]] Gid address(u32 index) const { return device.gids.at(index)->gid; }

    rm::Device device;
    roce::Adapter adapter;
    GuestDriver driver;

private:
    u8 number_;
};

}  // namespace pvroce::harness

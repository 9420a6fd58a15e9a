// A DPDK port under a real poll core. It starts the EAL in its own way, and so needs a process of its own.
#include <sys/socket.h>

#include <filesystem>
#include <latch>

#include "emu/base/unix_socket.hpp"
#include "tests/backend/live_guest.hpp"

namespace pvroce::test {

// A memif client calls its server only as its port starts, so a restart shows as a connection.
TEST(Uplink, ARestartWaitsForACoreThatMayBeInTheDriver) {
    std::string folder = std::filesystem::temp_directory_path() / "pvroce-XXXXXX";
    ASSERT_NE(mkdtemp(folder.data()), nullptr);
    const std::string path = folder + "/link";
    harness::or_throw(pmd::start_eal({"--no-huge", "--no-shconf", "--no-telemetry", "--vdev",
                                      "net_memif,role=client,socket-abstract=no,socket=" + path}));
    const auto plane = harness::or_throw(pmd::DataPlane::start({std::nullopt}, pmd::Idle::sleep));
    UnixListener server = harness::or_throw(UnixListener::open(path, SOCK_SEQPACKET));
    Fd call;
    const auto is_called = [&] {
        if (!call) call = server.accept();
        if (!call) plane->uplink()->check_link();
        return static_cast<bool>(call);
    };

    std::latch stalled{1};
    std::latch released{1};
    const std::jthread staller{[&] {
        plane->run_on(0, [&] {
            stalled.count_down();
            released.wait();
        });
    }};
    stalled.wait();
    EXPECT_FALSE(eventually(is_called, 1s));
    released.count_down();
    EXPECT_TRUE(eventually(is_called));
    std::filesystem::remove_all(folder);
}

}  // namespace pvroce::test

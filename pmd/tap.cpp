#include "pmd/tap.hpp"

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <sys/ioctl.h>

#include "emu/base/fail.hpp"

namespace pvroce::pmd {

Result<std::unique_ptr<Tap>> Tap::create(const std::string& name, EventLoop& loop, Bridge& bridge, rm::Device& device) {
    if (name.size() >= IFNAMSIZ || name.find_first_of("%/: \t\n") != std::string::npos) {
        return fail(Cause::bad_argument, "'{}' cannot name a tap: use up to {} letters and digits", name, IFNAMSIZ - 1);
    }
    const auto failure = [&name] {
        const int code = errno;
        const bool denied = code == EPERM || code == EACCES;
        return fail(
            Cause::system_error, "cannot set up the tap {}: {}{}", name, std::generic_category().message(code),
            denied ? ". It needs access to /dev/net/tun, and network privileges, which `unshare -Urn` gives" : "");
    };
    ifreq request{};
    name.copy(request.ifr_name, name.size());
    request.ifr_flags = IFF_TAP | IFF_NO_PI;
    Fd fd{open("/dev/net/tun", O_RDWR | O_CLOEXEC | O_NONBLOCK)};
    if (!fd || ioctl(fd.get(), TUNSETIFF, &request) != 0) return failure();

    request.ifr_hwaddr.sa_family = ARPHRD_ETHER;
    std::ranges::copy(device.mac.bytes, request.ifr_hwaddr.sa_data);
    const Fd control{socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
    if (ioctl(fd.get(), SIOCSIFHWADDR, &request) != 0 || ioctl(control.get(), SIOCGIFFLAGS, &request) != 0)
        return failure();
    request.ifr_flags |= IFF_UP;
    if (ioctl(control.get(), SIOCSIFFLAGS, &request) != 0) return failure();
    return std::unique_ptr<Tap>{new Tap{std::move(fd), loop, bridge, device}};
}

Tap::Tap(Fd fd, EventLoop& loop, Bridge& bridge, rm::Device& device)
    : Port{bridge, device}, fd_{std::move(fd)}, watch_{loop, fd_.get(), [this] { receive(); }} {}

// A tap that is down refuses frames, as an unplugged cable would.
bool Tap::send(ConstBytes frame) { return write(fd_.get(), frame.data(), frame.size()) >= 0 || errno == EIO; }

void Tap::receive() {
    constexpr int most_at_once = 64;
    std::array<u8, 65'536 + wire::ethernet_size + wire::vlan_tag_size> frame;
    for (int count = 0; count < most_at_once; ++count) {
        const ssize_t size = read(fd_.get(), frame.data(), frame.size());
        // The interface has been deleted, and would otherwise stay readable for ever.
        if (size < 0 && errno == EBADFD) watch_.want(false);
        if (size < 0) return;
        received({frame.data(), static_cast<std::size_t>(size)});
    }
}

}  // namespace pvroce::pmd

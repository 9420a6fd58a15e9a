// The least that 64 KiB messages over --udp can cost: the copies, the CRC at each end, and raw UDP with segmentation
// offload. It has no headers, no ACKs and no flow control, and what the receiver does not keep up with is lost.
// Usage: udp-floor send|receive ADDRESS PATH_MTU copy|map SECONDS. The receiver prints Gb/s.
#include <arpa/inet.h>
#include <netinet/udp.h>
#include <sys/uio.h>

#include <iostream>

#include "emu/base/fd.hpp"
#include "emu/wire/icrc.hpp"

namespace {

using namespace pvroce;

constexpr u32 message_size = 65'536;
constexpr u16 port = 18'700;

struct Floor {
    // With `copy`, as in the daemon, a program's memory is reached by one system call for each datagram.
    void move(u8* to, u8* from, u32 size, bool is_outgoing) const {
        const iovec source{from, size};
        const iovec destination{to, size};
        if (is_mapped) {
            std::memcpy(to, from, size);
        } else if ((is_outgoing ? process_vm_readv(self, &destination, 1, &source, 1, 0)
                                : process_vm_writev(self, &source, 1, &destination, 1, 0)) != size) {
            throw std::system_error{errno, std::generic_category(), "process_vm"};
        }
    }

    void sum(u32 size) {
        for (u32 at = 0; at < size; at += mtu) sums ^= wire::icrc({&datagram[at], std::min(mtu, size - at)});
    }

    void send(const sockaddr_in& peer, Duration duration) {
        const u32 size = 65'400 / mtu * mtu;
        setsockopt(socket.get(), IPPROTO_UDP, UDP_SEGMENT, &mtu, sizeof mtu);
        for (const Time end = Clock::now() + duration; Clock::now() < end;) {
            move(datagram.data(), message.data(), size, true);
            sum(size);
            if (sendto(socket.get(), datagram.data(), size, 0, reinterpret_cast<const sockaddr*>(&peer), sizeof peer) <
                0)
                throw std::system_error{errno, std::generic_category(), "sendto"};
        }
    }

    // In Gb/s, from the first datagram on.
    double receive(const sockaddr_in& own, Duration duration) {
        const int on = 1;
        const int buffer_size = 16 << 20;
        const timeval patience{10, 0};
        setsockopt(socket.get(), IPPROTO_UDP, UDP_GRO, &on, sizeof on);
        setsockopt(socket.get(), SOL_SOCKET, SO_RCVBUF, &buffer_size, sizeof buffer_size);
        setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
        if (bind(socket.get(), reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0)
            throw std::system_error{errno, std::generic_category(), "bind"};
        std::cout << "ready" << std::endl;  // NOLINT(performance-avoid-endl): the sender waits for it.
        u64 bytes = 0;
        for (Time start = never;; start = std::min(start, Clock::now())) {
            const ssize_t size = recv(socket.get(), datagram.data(), datagram.size(), 0);
            if (size < 0) throw std::system_error{errno, std::generic_category(), "recv"};
            sum(size);
            move(message.data(), datagram.data(), size, false);
            bytes += size;
            if (const Time now = Clock::now(); now - duration >= start)
                return 8.0 * static_cast<double>(bytes) / static_cast<double>((now - start).count());
        }
    }

    u32 mtu;
    bool is_mapped;
    pid_t self = getpid();
    Fd socket{::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
    u32 sums = 0;
    alignas(64) std::array<u8, message_size> message{};
    alignas(64) std::array<u8, message_size> datagram{};
};

}  // namespace

int main(int count, char** arguments) {
    try {
        if (count != 6) throw std::invalid_argument{"usage: udp-floor send|receive ADDRESS PATH_MTU copy|map SECONDS"};
        const std::vector<std::string> words{arguments + 1, arguments + count};
        const sockaddr_in address{AF_INET, htons(port), {inet_addr(arguments[2])}};
        const Duration duration{static_cast<Duration::rep>(std::stod(words[4]) * 1e9)};
        Floor floor{static_cast<u32>(std::stoul(words[2])), words[3] == "map"};
        // The sender goes on for longer, so that the receiver has traffic to the end of its time.
        if (words[0] == "send") {
            floor.send(address, duration * 3 / 2);
        } else {
            std::cout << floor.receive(address, duration) << '\n';
        }
        return 0;
    } catch (const std::exception& error) {
        std::cerr << "udp-floor: " << error.what() << '\n';
        return 1;
    }
}

// Prints the median time, in microseconds, that /bin/true takes from its start to its end.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>

int main() {
    std::array<double, 501> times{};
    std::string path = "/bin/true";
    const std::array<char*, 2> arguments{path.data()};
    for (double& time : times) {
        const auto start = std::chrono::steady_clock::now();
        pid_t child = 0;
        int status = 0;
        if (posix_spawn(&child, path.c_str(), nullptr, nullptr, arguments.data(), environ) != 0 ||
            waitpid(child, &status, 0) != child || status != 0) {
            return 1;
        }
        time = std::chrono::duration<double, std::micro>{std::chrono::steady_clock::now() - start}.count();
    }
    std::ranges::sort(times);
    std::cout << times[times.size() / 2] << '\n';
}

// Lines for the user that the daemon cannot pass on, because the library has no connection to it.
#pragma once

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <string_view>

namespace pvroce::client {

// `pvroce run --quiet` sets it.
inline constexpr const char* quiet_variable = "PVROCE_QUIET";

// It allocates nothing and takes no lock, so a child may call it after vfork().
template <class... Text>
void tell_user(const Text&... texts) {
    if (std::getenv(quiet_variable) != nullptr) return;
    const auto part = [](std::string_view text) { return iovec{const_cast<char*>(text.data()), text.size()}; };
    const std::array parts{part("pvroce: "), part(texts)..., part("\n")};
    const int saved = errno;
    syscall(SYS_writev, STDERR_FILENO, parts.data(), parts.size());
    errno = saved;
}

}  // namespace pvroce::client

// Owning handles for libnl's objects, and the socket that the rest of this folder talks to the kernel with.
#pragma once

#include <memory>

#include "emu/base/error.hpp"

struct nl_sock;

namespace pvroce::net {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// It belongs to the network namespace of the calling thread, and asking through it needs no privilege.
Result<Owned<nl_sock>> open_route_socket();

}  // namespace pvroce::net

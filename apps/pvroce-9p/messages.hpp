// The little of 9P2000.L that a proxy has to understand.
#pragma once

#include <string>
#include <vector>

#include "emu/base/bytes.hpp"

namespace pvroce::ninep {

// A length of four bytes, which counts itself, a type, and a tag of two.
inline constexpr u32 header_size = 7;
inline constexpr u32 largest_message = 128 << 10;

std::vector<u8> version_request();

// Makes a guest's request fit for a jailed diod that runs as `user`. It may move it to `scratch`.
// Gives nothing if it is malformed.
ConstBytes sanitize_request(Bytes request, const std::string& folder, u32 user, std::vector<u8>& scratch);

// Reads one message from a stream. Gives nothing at its end, or if the message does not fit.
ConstBytes read_message(int stream, Bytes room);

}  // namespace pvroce::ninep

// Where the device's files in /sys and /dev really are: in the daemon's runtime folder.
#pragma once

#include <array>
#include <climits>
#include <string_view>

namespace pvroce::client::device_files {

using Path = std::array<char, PATH_MAX>;

// A quick test, which nearly every path fails.
bool may_redirect(const char* path);
// Writes the path that stands for `path`, if there is one.
bool redirect(std::string_view path, Path& redirected);

}  // namespace pvroce::client::device_files

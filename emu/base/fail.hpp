// Formatted errors. Apart from error.hpp, because the preloaded library does not link fmt.
#pragma once

#include <fmt/core.h>

#include "emu/base/error.hpp"

namespace pvroce {

template <class... Args>
Failure fail(Cause cause, fmt::format_string<Args...> format, Args&&... args) {
    return Failure{Error{cause, info(cause).code, fmt::format(format, std::forward<Args>(args)...)}};
}

inline std::string explain(const Fault& fault) {
    const auto& [a, b, c, d] = fault.values;
    return fmt::format(fmt::runtime(info(fault.cause).explanation), a, b, c, d);
}

}  // namespace pvroce

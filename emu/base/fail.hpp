// Formatted errors. Apart from error.hpp, because the preloaded library does not link fmt.
#pragma once

#include <fmt/core.h>

#include "emu/base/error.hpp"
#include "emu/base/qp_error.hpp"

namespace pvroce {

template <class... Args>
Failure fail(Cause cause, fmt::format_string<Args...> format, Args&&... args) {
    return Failure{Error{cause, info(cause).code, fmt::format(format, std::forward<Args>(args)...)}};
}

std::string explain(const QpError& error);
// Rewrites what explain() gave for a program that sets rdma_conn_param, and no QP attributes.
std::string in_words_of_rdma_cm(std::string explanation);
std::string_view qp_state_name(std::uint64_t state);

}  // namespace pvroce

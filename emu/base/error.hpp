// Control-path failures, which carry a sentence for the user.
#pragma once

#include <string>
#include <system_error>
#include <tl/expected.hpp>

#include "emu/base/cause.hpp"

namespace pvroce {

struct Error {
    Cause cause;
    int code;
    std::string message;
};

template <class T = void>
using Result = tl::expected<T, Error>;
using Failure = tl::unexpected<Error>;

inline Failure system_failure(std::string_view action, int code = errno) {
    return Failure{
        Error{Cause::system_error, code, std::string{action} + ": " + std::generic_category().message(code)}};
}

}  // namespace pvroce

#define PVROCE_TRY(expression)                                  \
    do {                                                        \
        if (auto tried = (expression); !tried) {                \
            return ::pvroce::Failure{std::move(tried.error())}; \
        }                                                       \
    } while (false)

// Declares `name` as the value of `expression`, or returns its error.
// NOLINTBEGIN(bugprone-macro-parentheses): a declared name cannot be parenthesised.
#define PVROCE_LET(name, expression)                                \
    auto name##_result = (expression);                              \
    if (!name##_result) {                                           \
        return ::pvroce::Failure{std::move(name##_result.error())}; \
    }                                                               \
    [[maybe_unused]] auto& name = *name##_result
// NOLINTEND(bugprone-macro-parentheses)

// Turns a QP error's numbers into a sentence.
#include "emu/base/fail.hpp"

namespace pvroce {
namespace {

constexpr std::array hints{
#define PVROCE_HINT_TEXT(name, text) text,
    PVROCE_HINTS(PVROCE_HINT_TEXT)
#undef PVROCE_HINT_TEXT
};

std::string access_names(std::uint64_t flags) {
    std::string text;
    for (const char* const name : {"LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC", "MW_BIND",
                                   "ZERO_BASED", "ON_DEMAND", "HUGETLB", "FLUSH_GLOBAL", "FLUSH_PERSISTENT"}) {
        if ((flags & 1) != 0) text += fmt::format("{}IBV_ACCESS_{}", text.empty() ? "" : " and ", name);
        flags >>= 1;
    }
    return text;
}

}  // namespace

std::string_view qp_state_name(std::uint64_t state) {
    constexpr std::array names{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
    return state < names.size() ? names[state] : "an unknown state";
}

std::string explain(const QpError& error) {
    constexpr std::array works{"",
                               "a SEND",
                               "a WRITE",
                               "a READ",
                               "an atomic",
                               "a receive",
                               "the peer's WRITE",
                               "the peer's READ",
                               "the peer's atomic",
                               "a FLUSH",
                               "an ATOMIC WRITE",
                               "the peer's FLUSH",
                               "the peer's ATOMIC WRITE"};
    const std::string opening =
        error.work == Work::none ? "" : fmt::format("{} failed: ", works.at(static_cast<std::size_t>(error.work)));
    const std::string text =
        fmt::format("{}{}{}", opening, info(error.cause).explanation, hints.at(static_cast<std::size_t>(error.hint)));
    const auto& [a, b, c, d] = error.values;
    return fmt::format(fmt::runtime(text), a, b, c, d, access_names(b), qp_state_name(d));
}

}  // namespace pvroce

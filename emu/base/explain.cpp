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
    // The only remote access that a SEND asks for is to invalidate a key.
    const bool invalidates = error.cause == Cause::remote_access_error && error.work == Work::send;
    const std::string_view cause =
        invalidates ? "QP {0} refused to invalidate key {3:#x}" : info(error.cause).explanation;
    const std::string text = fmt::format("{}{}{}", opening, cause, hints.at(static_cast<std::size_t>(error.hint)));
    const auto& [a, b, c, d] = error.values;
    return fmt::format(fmt::runtime(text), a, b, c, d, access_names(b), qp_state_name(d));
}

std::string in_words_of_rdma_cm(std::string explanation) {
    // rdma_cm always allows WRITEs, and allows READs and atomics if responder_resources is not 0.
    constexpr auto words = std::to_array<std::pair<std::string_view, std::string_view>>({
        {"IBV_ACCESS_REMOTE_READ in qp_access_flags", "responder_resources above 0 in this end's rdma_conn_param"},
        {"IBV_ACCESS_REMOTE_ATOMIC in qp_access_flags", "responder_resources above 0 in this end's rdma_conn_param"},
        {"its qp_access_flags do not allow it", "the responder_resources of its rdma_conn_param are 0"},
        {"max_dest_rd_atomic", "responder_resources"},
        {"max_rd_atomic", "initiator_depth"},
        {"rnr_retry 7", "rnr_retry_count 7"},
        {"the link, both GID indices, dest_qp_num, the PSNs and that path_mtu fits the network",
         "the link, and that the MTU is the same all the way"},
        {"dest_qp_num is wrong or it was destroyed", "the peer has destroyed it or has exited"},
    });
    for (const auto& [verbs, rdma_cm] : words) {
        if (const std::size_t at = explanation.find(verbs); at != std::string::npos)
            explanation.replace(at, verbs.size(), rdma_cm);
    }
    return explanation;
}

}  // namespace pvroce

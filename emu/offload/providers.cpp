#include "emu/offload/providers.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include "emu/base/fail.hpp"

namespace pvroce::offload {
namespace {

// The RoCE providers of rdma-core 65 that touch an SGE's address only for what the daemon never asks for: inline
// sends, raw packet QPs and mlx4dv's inline receives. mlx5 is among them once scatter to CQE is off.
constexpr auto checked_providers = std::to_array<std::string_view>(
    {"bnxt_re", "erdma", "ionic", "irdma", "mana", "mlx4", "mlx5", "ocrdma", "qedr", "rxe", "vmw_pvrdma"});

// With scatter to CQE, a small message arrives inside its completion, and ibv_poll_cq() copies it to the SGE's address.
// mlx5 reads this variable whenever it makes a QP.
constexpr const char* scatter_to_cqe = "MLX5_SCATTER_TO_CQE";

// Before main(), because setenv() is not safe once there are threads, and a card can be opened at any time.
[[gnu::constructor]] void turn_off_scatter_to_cqe() { setenv(scatter_to_cqe, "0", 1); }

// The files are named like libmlx5.so.1 and librxe-rdmav34.so.
std::string_view provider_in(std::string_view file) {
    file.remove_prefix(file.rfind('/') + 1);
    if (file.starts_with("lib")) file.remove_prefix(3);
    return file.substr(0, file.find_first_of("-."));
}

}  // namespace

std::string provider_file(const ibv_context& context) {
    Dl_info place{};
    const bool found = dladdr(reinterpret_cast<const void*>(context.ops.poll_cq), &place) != 0;
    return found && place.dli_fname != nullptr ? place.dli_fname : "";
}

Result<> admit_provider(std::string_view card, std::string_view file) {
    const std::string_view provider = provider_in(file);
    // It has no switch for its inline receives, and takes the operands of a long atomic for pointers.
    if (provider == "hns") {
        return fail(Cause::unsupported,
                    "{} cannot be used: its provider, hns, copies small messages to addresses that a guest chooses, "
                    "inside the daemon. Use backend=soft",
                    card);
    }
    if (std::ranges::count(checked_providers, provider) == 0) {
        return fail(Cause::unsupported,
                    "{} cannot be used: its provider, '{}', is not known to keep a guest's addresses away from the "
                    "daemon's memory. Use backend=soft",
                    card, file);
    }
    if (const char* const value = std::getenv(scatter_to_cqe); value == nullptr || std::string_view{value} != "0")
        return fail(Cause::unsupported, "{} cannot be used: something in this process has changed {} from 0", card,
                    scatter_to_cqe);
    return {};
}

}  // namespace pvroce::offload

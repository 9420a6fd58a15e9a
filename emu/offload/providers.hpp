// Which of libibverbs' providers may be given a guest's requests.
//
// An SGE holds a guest's address. Only the card can translate it, and only the card checks its key. A provider that
// itself copies to or from that address would take it for one of ours, and so let the guest reach the daemon's memory.
#pragma once

#include <infiniband/verbs.h>

#include "emu/base/error.hpp"

namespace pvroce::offload {

// The file of the library that serves the context.
std::string provider_file(const ibv_context& context);

// Fails unless the provider in that file is known to leave SGE addresses to the card.
Result<> admit_provider(std::string_view card, std::string_view file);

}  // namespace pvroce::offload

// What all of one context's verbs share.
#pragma once

#include "emu/rm/backend.hpp"
#include "emu/rm/core_access.hpp"

namespace pvroce::rm {

struct ControlPath {
    // Fails if a fault rule asks for this call to be refused.
    [[nodiscard]] Result<> permit(diag::Call call, Qpn qpn = {}) const {
        diag::Injector* const injector = context.device().injector;
        if (injector == nullptr || qpn == Qpn::gsi || !injector->refuses(context.endpoint(qpn), call)) return {};
        return fail(Cause::injected, "a call was refused on purpose, as --fault or `pvroce fault` asked");
    }

    [[nodiscard]] diag::Counters& counters() const { return context.device().counters; }

    Context& context;
    Backend& backend;
    Mirror& mirror;
    CoreAccess cores;
    Budget budget;
};

}  // namespace pvroce::rm

// MemorySanitizer needs every library to be built with it, and a distribution's librdmacm is not. So under MSan the
// calls to that library go through wrappers, which mark what it gives back as initialised.
#pragma once

#include "client/preload/imports.hpp"

namespace pvroce::client {

// For redirect_imports().
void* wrap_for_msan(const Import& import);

}  // namespace pvroce::client

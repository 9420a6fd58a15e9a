// gcc's AddressSanitizer refuses to start behind a preloaded library, in case that one replaces malloc. Ours does not.
#include "client/entry.hpp"

// `pvroce run` also puts this in ASAN_OPTIONS, for programs that define this function themselves. The function serves
// those whose test runner overwrites the variable.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the sanitizer's name.
PVROCE_EXPORT const char* __asan_default_options() { return "verify_asan_link_order=0"; }

// Programs that load libibverbs by name, and look its functions up in that handle, would bypass a preload.
// They get this library's handle instead. It has the same symbol versions, and depends on libibverbs for the rest.
#include <string_view>

#include "client/entry.hpp"

namespace pvroce::client {
namespace {

[[gnu::noinline]] const char* library_to_load(const char* file) {
    if (file == nullptr) return file;
    const std::string_view path{file};
    const std::string_view name = path.substr(path.rfind('/') + 1);
    Dl_info own{};
    const bool is_verbs = name == "libibverbs.so" || name == "libibverbs.so.1";
    return is_verbs && dladdr(reinterpret_cast<void*>(&library_to_load), &own) != 0 ? own.dli_fname : file;
}

}  // namespace

// This must compile to a jump. glibc takes the caller's RUNPATH from the return address.
PVROCE_EXPORT void* dlopen(const char* file, int mode) noexcept {
    return PVROCE_NEXT(dlopen)(library_to_load(file), mode);
}

}  // namespace pvroce::client

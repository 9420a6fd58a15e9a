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

using Dlopen = void* (*)(const char*, int);
[[gnu::noinline]] Dlopen next_dlopen() { return PVROCE_NEXT_AS(Dlopen, "dlopen"); }

}  // namespace

// This must end in a jump, because glibc takes the caller's RUNPATH from the return address. Compilers that have
// `musttail` refuse to build it otherwise. Older versions of gcc are told to optimise it so, whatever the build's
// flags.
#if __has_cpp_attribute(clang::musttail)
#define PVROCE_MAY_JUMP
#define PVROCE_JUMP [[clang::musttail]] return
#else
#define PVROCE_MAY_JUMP __attribute__((optimize("O2", "optimize-sibling-calls"), no_sanitize("address", "thread")))
#define PVROCE_JUMP return
#endif

PVROCE_EXPORT void* hook_dlopen(const char* file, int mode) asm("dlopen");
PVROCE_MAY_JUMP void* hook_dlopen(const char* file, int mode) {
    PVROCE_JUMP next_dlopen()(library_to_load(file), mode);
}

}  // namespace pvroce::client

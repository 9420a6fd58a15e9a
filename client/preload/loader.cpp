// A preload comes first only in the global scope. A look-up through a library's handle passes it by, and so do the
// calls of a library that was loaded with RTLD_DEEPBIND. These hooks bring both back to us.
#include "client/entry.hpp"
#include "client/preload/imports.hpp"
#include "client/preload/msan_calls.hpp"

namespace pvroce::client {
namespace {

constinit std::atomic<bool> has_deep_binding{false};

void* undo_deep_binding(const Import& import) {
    // glob() has two versions, which the name alone cannot tell apart.
    if (*import.file == '\0' || has_prefix(import.name, "glob") || find_own(import.name) == nullptr) return nullptr;
    void* const nearest = next_dlsym()(import.handle, import.name);
    const bool passes_us_by = (import.target == nullptr || import.target == nearest) &&
                              (lies_in(nearest, "libc.so") || lies_in(nearest, "libibverbs"));
    return passes_us_by ? next_dlsym()(RTLD_DEFAULT, import.name) : nullptr;
}

// No code of ours can run after dlopen(), which has to be a jump. But a program calls dlsym() to get into what it
// loaded.
void follow_loads() {
    static constinit std::atomic<unsigned long long> followed{0};
    if (!has_deep_binding && !has_msan()) return;
    const sanitizers::Unchecked unchecked;
    const unsigned long long loads = count_of_loads();
    if (followed == loads) return;
    if (has_deep_binding) redirect_imports(undo_deep_binding);
    if (has_msan()) redirect_imports(wrap_for_msan);
    followed = loads;
}

// The handle in which to look for a verb that we export.
void* scope_for_verb(void* handle) {
    const sanitizers::Unchecked unchecked;
    // A program that asks whether it has libibverbs gets the answer that it would get without us.
    if (handle == RTLD_DEFAULT) return loaded_libibverbs() != nullptr ? handle : RTLD_NEXT;
    void* const first_verb = next_dlsym()(handle, "ibv_get_device_list");
    if (first_verb == find_own("ibv_get_device_list")) return loaded_libibverbs() != nullptr ? handle : RTLD_NEXT;
    return lies_in(first_verb, "libibverbs") ? own_handle() : handle;
}

// The volatile keeps these from ending in a jump, because RTLD_NEXT has to mean the library after ours.
void* look_up_verb(void* handle, const char* name) {
    void* volatile found = next_dlsym()(scope_for_verb(handle), name);
    return found;
}

void* look_up_versioned_verb(void* handle, const char* name, const char* version) {
    void* const ours = next_dlvsym()(scope_for_verb(handle), name, version);
    // libibverbs also keeps the forms of version 1.0, which we lack.
    void* volatile found = ours != nullptr || handle == RTLD_DEFAULT ? ours : next_dlvsym()(handle, name, version);
    return found;
}

[[gnu::noinline]] bool is_for_our_verb(void* handle, const char* name) {
    if (handle == RTLD_NEXT) return sanitizers::note_look_up(), false;
    if (handle != RTLD_DEFAULT || has_deep_binding) follow_loads();
    return is_verb_name(name) && find_own(name) != nullptr;
}

using Dlopen = void* (*)(const char*, int);

[[gnu::noinline]] Dlopen prepare_dlopen(int mode) {
    if ((mode & RTLD_DEEPBIND) != 0) has_deep_binding = true;
    return PVROCE_NEXT_AS(Dlopen, "dlopen");
}

[[gnu::constructor]] void follow_first_loads() {
    sanitizers::note_libraries_started();
    follow_loads();
}

}  // namespace

// These must end in a jump, because glibc takes the caller's RUNPATH and scope from the return address. Compilers that
// have `musttail` refuse to build them otherwise. Older versions of gcc are told to optimise them so, whatever the
// build's flags.
#if __has_cpp_attribute(clang::musttail)
#define PVROCE_MAY_JUMP
#define PVROCE_JUMP [[clang::musttail]] return
#else
#define PVROCE_MAY_JUMP __attribute__((optimize("O2", "optimize-sibling-calls"), no_sanitize("address", "thread")))
#define PVROCE_JUMP return
#endif

PVROCE_EXPORT void* hook_dlopen(const char* file, int mode) asm("dlopen");
PVROCE_MAY_JUMP void* hook_dlopen(const char* file, int mode) { PVROCE_JUMP prepare_dlopen(mode)(file, mode); }

PVROCE_EXPORT void* hook_dlsym(void* handle, const char* name) asm("dlsym");
PVROCE_MAY_JUMP void* hook_dlsym(void* handle, const char* name) {
    const Dlsym look_up = is_for_our_verb(handle, name) ? look_up_verb : next_dlsym();
    PVROCE_JUMP look_up(handle, name);
}

PVROCE_EXPORT void* hook_dlvsym(void* handle, const char* name, const char* version) asm("dlvsym");
PVROCE_MAY_JUMP void* hook_dlvsym(void* handle, const char* name, const char* version) {
    const Dlvsym look_up = is_for_our_verb(handle, name) ? look_up_versioned_verb : next_dlvsym();
    PVROCE_JUMP look_up(handle, name, version);
}

}  // namespace pvroce::client

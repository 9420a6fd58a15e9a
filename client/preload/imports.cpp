#include "client/preload/imports.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <bit>
#include <span>
#include <string>
#include <vector>

#include "client/forks.hpp"
#include "client/preload/symbols.hpp"
#include "emu/mem/kernel_page.hpp"

namespace pvroce::client {
namespace {

#ifdef __x86_64__
constexpr u32 call_slot = R_X86_64_JUMP_SLOT;
constexpr u32 address_slot = R_X86_64_GLOB_DAT;
#else
constexpr u32 call_slot = R_AARCH64_JUMP_SLOT;
constexpr u32 address_slot = R_AARCH64_GLOB_DAT;
#endif

struct LoadedObject {
    std::string file;
    u64 start;
    u64 end = 0;
    // The pages that the loader made read-only once it had filled them in.
    u64 sealed_start = 0;
    u64 sealed_end = 0;
};

u64 page_of(u64 address) { return address - address % mem::kernel_page_size(); }

int add_object(dl_phdr_info* found, std::size_t /*size*/, void* list) {
    LoadedObject object{found->dlpi_name, ~u64{0}};
    for (const ElfW(Phdr) & segment : std::span{found->dlpi_phdr, found->dlpi_phnum}) {
        const u64 start = found->dlpi_addr + segment.p_vaddr;
        if (segment.p_type == PT_LOAD) {
            object.start = std::min(object.start, start);
            object.end = std::max(object.end, start + segment.p_memsz);
        } else if (segment.p_type == PT_GNU_RELRO) {
            object.sealed_start = page_of(start);
            object.sealed_end = page_of(start + segment.p_memsz);
        }
    }
    static_cast<std::vector<LoadedObject>*>(list)->push_back(std::move(object));
    return 0;
}

void write_slot(const LoadedObject& object, u64 slot, void* target) {
    const bool is_sealed = slot >= object.sealed_start && slot < object.sealed_end;
    const auto protect = [slot](int protection) {
        return syscall(SYS_mprotect, page_of(slot), mem::kernel_page_size(), protection) == 0;
    };
    // Another thread must not seal the page again between these steps.
    const ProcessLock lock;
    if (is_sealed && !protect(PROT_READ | PROT_WRITE)) return;
    __atomic_store_n(std::bit_cast<void**>(slot), target, __ATOMIC_RELAXED);
    if (is_sealed) protect(PROT_READ);
}

void redirect_object(const LoadedObject& object, void* handle, void* (*choose)(const Import&)) {
    link_map* map = nullptr;
    if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) return;
    const auto* const symbols = dynamic_table<ElfW(Sym)>(*map, DT_SYMTAB);
    const auto* const names = dynamic_table<char>(*map, DT_STRTAB);
    for (const auto& [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
        const std::span relocations{dynamic_table<ElfW(Rela)>(*map, table),
                                    dynamic_value(*map, size) / sizeof(ElfW(Rela))};
        for (const ElfW(Rela) & relocation : relocations) {
            const u32 type = ELF64_R_TYPE(relocation.r_info);
            if (type != call_slot && type != address_slot) continue;
            const ElfW(Sym)& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
            const u64 slot = map->l_addr + relocation.r_offset;
            const u64 target = *std::bit_cast<const u64*>(slot);
            // A lazy slot leads back into the object's own procedure linkage table.
            const bool is_lazy = type == call_slot && target >= object.start && target < object.end &&
                                 target != map->l_addr + symbol.st_value;
            const Import import{handle, object.file.c_str(), names + symbol.st_name,
                                is_lazy ? nullptr : std::bit_cast<void*>(target)};
            if (void* const chosen = target != 0 ? choose(import) : nullptr) write_slot(object, slot, chosen);
        }
    }
}

}  // namespace

void redirect_imports(void* (*choose)(const Import&)) {
    std::vector<LoadedObject> objects;
    dl_iterate_phdr(add_object, &objects);
    for (const LoadedObject& object : objects) {
        if (const auto own = std::bit_cast<u64>(&add_object); own >= object.start && own < object.end) continue;
        // This waits for another thread that is still loading the object, and keeps it from being unloaded.
        void* const handle = dlopen(object.file.empty() ? nullptr : object.file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
        if (handle == nullptr) continue;
        redirect_object(object, handle, choose);
        dlclose(handle);
    }
}

unsigned long long count_of_loads() {
    unsigned long long count = 0;
    dl_iterate_phdr(
        [](dl_phdr_info* object, std::size_t /*size*/, void* result) {
            *static_cast<unsigned long long*>(result) = object->dlpi_adds;
            return 1;
        },
        &count);
    return count;
}

}  // namespace pvroce::client

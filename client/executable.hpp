// Whether a program that is about to be started can take the preloaded library, and has a use for it. Nothing here
// allocates or takes a lock, so a child may use it after vfork().
#pragma once

#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <string_view>

namespace pvroce::client {

class Executable {
public:
    // With `searches_path`, a name without a slash is looked for as execvp() does.
    Executable(const char* name, bool searches_path) {
        const std::string_view file = name;
        if (!searches_path || file.find('/') != std::string_view::npos) {
            open(name);
            return;
        }
        const char* const variable = std::getenv("PATH");
        for (std::string_view rest = variable != nullptr ? variable : "/bin:/usr/bin"; fd_ < 0 && !rest.empty();) {
            const std::string_view folder = rest.substr(0, rest.find(':'));
            rest.remove_prefix(std::min(folder.size() + 1, rest.size()));
            std::array<char, PATH_MAX> path{};
            if (folder.size() + file.size() + 2 > path.size()) continue;
            std::size_t size = folder.copy(path.data(), folder.size());
            if (size != 0) path[size++] = '/';
            file.copy(&path[size], file.size());
            open(path.data());
        }
    }
    Executable(const Executable&) = delete;
    Executable& operator=(const Executable&) = delete;
    ~Executable() {
        if (fd_ >= 0) syscall(SYS_close, fd_);
    }

    // The loader has no interpreter either, but it has a library's name.
    [[nodiscard]] bool is_static() const {
        return header_.e_phnum != 0 && find_segment(PT_INTERP).p_type == PT_NULL &&
               !has_entry([](const Elf64_Dyn& entry) { return entry.d_tag == DT_SONAME; });
    }

    // The loader ignores the paths in LD_PRELOAD for such a program.
    [[nodiscard]] bool changes_user() const {
        struct stat status{};
        return syscall(SYS_fstat, fd_, &status) == 0 && (status.st_mode & S_ISUID) != 0 && status.st_uid != getuid();
    }

    // Whether it is linked with libibverbs or librdmacm itself.
    [[nodiscard]] bool uses_rdma() const {
        Elf64_Addr names = 0;
        const bool has_names = has_entry([&names](const Elf64_Dyn& entry) {
            names = entry.d_un.d_ptr;
            return entry.d_tag == DT_STRTAB;
        });
        const Elf64_Phdr segment = find_segment(PT_LOAD, names);
        return has_names && has_entry([&](const Elf64_Dyn& entry) {
                   if (entry.d_tag != DT_NEEDED) return false;
                   const auto start =
                       read<std::array<char, 16>>(names - segment.p_vaddr + segment.p_offset + entry.d_un.d_val);
                   const std::string_view name{start.data(), start.size()};
                   return name.starts_with("libibverbs") || name.starts_with("librdmacm");
               });
    }

private:
    void open(const char* path) {
        if (syscall(SYS_faccessat, AT_FDCWD, path, X_OK) != 0) return;
        fd_ = static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
        const auto header = read<Elf64_Ehdr>(0);
        const std::string_view magic{reinterpret_cast<const char*>(header.e_ident), SELFMAG};
        if (magic == ELFMAG && header.e_ident[EI_CLASS] == ELFCLASS64) header_ = header;
    }

    // What is not in the file reads as zeros.
    template <class Value>
    [[nodiscard]] Value read(Elf64_Off offset) const {
        Value value{};
        syscall(SYS_pread64, fd_, &value, sizeof value, offset);
        return value;
    }

    // With an address, it is the segment of that type that holds it.
    [[nodiscard]] Elf64_Phdr find_segment(Elf64_Word type, Elf64_Addr address = 0) const {
        for (Elf64_Half index = 0; index < header_.e_phnum; ++index) {
            const auto segment = read<Elf64_Phdr>(header_.e_phoff + index * sizeof(Elf64_Phdr));
            if (segment.p_type == type && (address == 0 || address - segment.p_vaddr < segment.p_filesz))
                return segment;
        }
        return {};
    }

    template <class Test>
    [[nodiscard]] bool has_entry(Test test) const {
        const Elf64_Phdr section = find_segment(PT_DYNAMIC);
        for (Elf64_Off at = 0; at < section.p_filesz; at += sizeof(Elf64_Dyn)) {
            const auto entry = read<Elf64_Dyn>(section.p_offset + at);
            if (entry.d_tag == DT_NULL || test(entry)) return entry.d_tag != DT_NULL;
        }
        return false;
    }

    int fd_ = -1;
    Elf64_Ehdr header_{};
};

}  // namespace pvroce::client

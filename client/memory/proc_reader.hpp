// Reads the lines of this process's files in /proc, without touching the heap, which may be half way through a move.
#pragma once

#include <array>
#include <charconv>
#include <optional>
#include <string_view>

#include "emu/base/types.hpp"

namespace pvroce::client {

enum class ProcFile : u8 { maps, smaps, status };

class ProcReader {
public:
    static constexpr std::size_t capacity = 4096;

    // The kernel works out only as many lines as it is asked for, which is `chunk` bytes at a time.
    explicit ProcReader(ProcFile file, std::size_t chunk = capacity);
    ProcReader(const ProcReader&) = delete;
    ProcReader& operator=(const ProcReader&) = delete;
    ~ProcReader();

    // The line is good until the next call. One that is longer than `capacity` loses its end.
    std::optional<std::string_view> next_line();
    [[nodiscard]] bool has_failed() const { return has_failed_; }

    // Spare descriptors serve when the files can no longer be opened: after chroot(), or at the limit on open files.
    // Only map mode keeps them, and there the ledger's lock covers these calls and all readers.
    static void open_spares();
    static void close_spares();

private:
    bool read_more();

    int own_fd_;
    int fd_;
    std::size_t chunk_;
    u64 position_ = 0;
    bool has_failed_ = false;
    bool is_in_long_line_ = false;
    std::string_view unread_;
    std::array<char, capacity> buffer_;
};

// Takes a number, the blanks before it and one character after it from the front of `text`.
inline u64 take_number(std::string_view& text, int base = 10) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
    u64 number = 0;
    const char* const end = std::from_chars(text.begin(), text.end(), number, base).ptr;
    text.remove_prefix(std::min<std::size_t>(end - text.begin() + 1, text.size()));
    return number;
}

// What follows the name in a line such as "Threads: 2".
inline std::optional<std::string_view> field_of(std::string_view line, std::string_view name) {
    return line.starts_with(name) ? std::optional{line.substr(name.size())} : std::nullopt;
}

}  // namespace pvroce::client

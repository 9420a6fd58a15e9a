#include "client/memory/area_settings.hpp"

#include <algorithm>

#include "client/memory/proc_reader.hpp"

namespace pvroce::client {
namespace {

struct FlagAdvice {
    std::string_view flag;
    int advice;
};

// The flags' names are those of VmFlags in proc(5).
constexpr std::array<FlagAdvice, 6> flag_advice{{{"dc", MADV_DONTFORK},
                                                 {"dd", MADV_DONTDUMP},
                                                 {"hg", MADV_HUGEPAGE},
                                                 {"nh", MADV_NOHUGEPAGE},
                                                 {"sr", MADV_SEQUENTIAL},
                                                 {"rr", MADV_RANDOM}}};

// Those of any private memory, and hints that bear only on speed. A flag of some later kernel is not among them.
constexpr std::array<std::string_view, 13> ordinary_flags{"rd", "wr", "mr", "mw", "me", "ac", "nr",
                                                          "sd", "hg", "nh", "sr", "rr", "mg"};

}  // namespace

OwnedPages AreaSettings::quick_place(u64 length) {
    constexpr u64 below_any_program = 1 << 20;
    return OwnedPages::anonymous(length, PROT_NONE, below_any_program);
}

std::optional<AreaSettings> AreaSettings::read(u64 address) {
    // About one area's lines.
    constexpr std::size_t chunk = 1024;
    ProcReader smaps{ProcFile::smaps, chunk};
    AreaSettings settings;
    bool is_inside = false;
    while (const auto line = smaps.next_line()) {
        if (const auto area = parse_area(*line)) {
            if (area->start > address) break;
            is_inside = address < area->end;
            settings.inode_ = area->inode;
            settings.offset_ = area->offset + (address - area->start);
        }
        if (!is_inside) continue;
        if (auto key = field_of(*line, "ProtectionKey:"))
            settings.protection_key_ = static_cast<int>(take_number(*key));
        if (const auto flags = field_of(*line, "VmFlags: ")) {
            for (std::size_t at = 0; at < flags->size(); at += 3) settings.add_flag(flags->substr(at, 2));
            return settings;
        }
    }
    return std::nullopt;
}

std::optional<AreaSettings> AreaSettings::of(const Area& area) {
    const OwnedPages sample = area.shared ? quick_place(kernel_page_size()) : OwnedPages{};
    const auto found = read(
        sample && page_calls::duplicate(area.start, kernel_page_size(), sample.start()) ? sample.start() : area.start);
    return found && found->inode_ == area.inode && found->offset_ == area.offset ? found : std::nullopt;
}

void AreaSettings::add_flag(std::string_view flag) {
    const auto* const entry = std::ranges::find(flag_advice, flag, &FlagAdvice::flag);
    if (entry != flag_advice.end()) advice_ |= 1U << (entry - flag_advice.begin());
    is_locked_ |= flag == "lo";
    locks_on_fault_ |= flag == "lf";
    is_ordinary_ &= std::ranges::find(ordinary_flags, flag) != ordinary_flags.end();
}

bool AreaSettings::is_inherited() const {
    static_assert(flag_advice[0].advice == MADV_DONTFORK);
    return (advice_ & 1) == 0;
}

bool AreaSettings::apply(u64 start, u64 length, int protection) const {
    for (std::size_t i = 0; i < flag_advice.size(); ++i) {
        if ((advice_ >> i & 1) != 0) page_calls::advise(start, length, flag_advice[i].advice);
    }
    return (protection_key_ != 0 ? pkey_mprotect(pointer_to(start), length, protection, protection_key_)
                                 : mprotect(pointer_to(start), length, protection)) == 0;
}

void AreaSettings::apply_lock(u64 start, u64 length) const {
    if (is_locked_) {
        mlock2(pointer_to(start), length, locks_on_fault_ ? MLOCK_ONFAULT : 0);
    } else {
        munlock(pointer_to(start), length);
    }
}

}  // namespace pvroce::client

#include "client/memory/ledger.hpp"

#include <algorithm>

#include "client/memory/held_pages.hpp"
#include "client/memory/proc_reader.hpp"
#include "client/memory/process_status.hpp"

namespace pvroce::client {
namespace {

// Each move adds up to three mappings, of which the kernel allows about 65,000.
constexpr std::size_t most_moved_ranges = 4096;
constexpr std::size_t most_areas = 48'000;

void add_part(std::vector<abi::host::SharedPart>& parts, const abi::host::SharedPart& part) {
    if (!parts.empty() && parts.back().address + parts.back().length == part.address &&
        parts.back().file_offset + parts.back().length == part.file_offset) {
        parts.back().length += part.length;
    } else if (parts.size() < abi::host::most_shared_parts) {
        parts.push_back(part);
    }
}

// The program may have unmapped an older MR's pages, and mapped others in their place.
bool is_shared_at(const std::vector<Area>& parts, u64 start, u64 end, u64 offset) {
    return all_areas(parts, start, end,
                     [&](const Area& part) { return part.shared && part.offset - part.start == offset - start; });
}

}  // namespace

// The state of the process during one call. Each part is read when it is first needed, because most calls need none.
class Ledger::Survey {
public:
    explicit Survey(const Ledger& ledger) : ledger_{ledger} {}

    const std::vector<Area>& areas() { return areas_ ? *areas_ : areas_.emplace(read_areas()); }
    const Places& places() { return places_ ? *places_ : places_.emplace(areas()); }
    bool is_single_threaded() { return status().is_single_threaded(); }

    bool can_hold_pages() {
        if (!can_hold_) can_hold_ = is_single_threaded() || HeldPages::can_hold_threads();
        return *can_hold_;
    }

    // Some pins are counted nowhere, such as a GPU's or those of direct I/O in flight, so the means to them is enough.
    bool may_have_pins() {
        if (!may_have_pins_) {
            may_have_pins_ = !ledger_.foreign_.empty() || status().may_have_pins() || areas().empty() ||
                             std::ranges::count(areas(), Backing::device, &Area::backing) != 0;
        }
        return *may_have_pins_;
    }

    void forget_areas() {
        areas_.reset();
        places_.reset();
    }

private:
    const ProcessStatus& status() { return status_ ? *status_ : status_.emplace(ProcessStatus::read()); }

    const Ledger& ledger_;
    std::optional<std::vector<Area>> areas_;
    std::optional<Places> places_;
    std::optional<ProcessStatus> status_;
    std::optional<bool> can_hold_;
    std::optional<bool> may_have_pins_;
};

template <class Visit>
void Ledger::for_each_moved(Visit visit) const {
    for (const auto& [start, span] : spans_) {
        if (span.moved) visit(*span.moved);
    }
    for (const MovedPages& moved : unused_) visit(moved);
}

void Ledger::add(SharedPages& pages) {
    Survey survey{*this};
    const u64 whole_start = page_ceiling(pages.address());
    const u64 whole_end = page_floor(pages.address() + pages.length());
    // They may be the very pages that are wanted.
    if (whole_start < whole_end && !unused_.empty() && survey.can_hold_pages()) return_unused(survey);
    mrs_.insert(&pages);
    for (const u64 edge : {pages.start(), whole_start, whole_end, pages.end()}) split_at(edge);
    for (u64 at = pages.start(); at < pages.end();) {
        const auto next = spans_.lower_bound(at);
        const bool is_new = next == spans_.end() || next->first != at;
        const bool is_whole = at >= whole_start && at < whole_end;
        const u64 limit = std::min(whole_end, next != spans_.end() ? next->first : whole_end);
        Span& span = !is_new    ? next->second
                     : is_whole ? add_span(at, limit, survey)
                                : spans_[at] = {at + kernel_page_size()};
        const auto& moved = span.moved;
        if (moved && moved->file() == file_.lock() &&
            (is_new || is_shared_at(moved->parts(survey.places()), at, span.end, moved->offset()))) {
            add_part(pages.parts, {at, span.end - at, moved->offset()});
        }
        ++span.users;
        at = span.end;
    }
    if (pages.parts.empty()) return;
    pages.file = file_.lock()->get();
    if (pages.file < 0) pages.parts.clear();
}

// A span that might move ends with its area.
Ledger::Span& Ledger::add_span(u64 start, u64 limit, Survey& survey) {
    Span& span = spans_[start] = {limit};
    if (forks_ > 0 || moved_count_ >= most_moved_ranges || !survey.can_hold_pages() || survey.may_have_pins() ||
        survey.areas().size() + 3 * moved_count_ > most_areas) {
        return span;
    }
    const auto area = std::ranges::upper_bound(survey.areas(), start, {}, &Area::end);
    if (area == survey.areas().end() || area->start > start) return span;
    span.end = std::min(limit, area->end);
    if (area->backing != Backing::anonymous || area->shared || area->protection != read_write) return span;

    std::shared_ptr<PageFile> file = file_.lock();
    if (!file || file->get() < 0) file_ = file = PageFile::create();
    if (file) span.moved = MovedPages::move_out(file, start, span.end - start, survey.is_single_threaded());
    if (span.moved) count_moved(1);
    return span;
}

void Ledger::split_at(u64 address) {
    const auto next = spans_.lower_bound(address);
    if (next == spans_.begin()) return;
    auto& [start, span] = *std::prev(next);
    if (span.end <= address) return;
    Span& rest = spans_[address] = {std::exchange(span.end, address), span.users};
    if (!span.moved) return;
    rest.moved = span.moved->split(address - start);
    ++moved_count_;
}

void Ledger::count_moved(std::ptrdiff_t change) {
    moved_count_ += change;
    if (change > 0) ProcReader::open_spares();
    if (moved_count_ == 0) ProcReader::close_spares();
}

bool Ledger::is_touched(const Area& area) const {
    const auto next = spans_.lower_bound(area.end);
    return next != spans_.begin() && std::prev(next)->second.end > area.start;
}

void Ledger::remove(SharedPages& pages) {
    Survey survey{*this};
    if (mrs_.erase(&pages) != 0 && release(pages)) return_unused(survey);
}

void Ledger::remove_all_of(const void* owner) {
    for (auto mr = mrs_.begin(); mr != mrs_.end();) {
        if ((*mr)->owner() != owner) {
            ++mr;
            continue;
        }
        release(**mr);
        mr = mrs_.erase(mr);
    }
    Survey survey{*this};
    return_unused(survey);
}

void Ledger::remove_foreign(const void* registration) {
    const auto found = foreign_.find(registration);
    if (found == foreign_.end()) return;
    foreign_.erase(found);
    Survey survey{*this};
    if (foreign_.empty()) return_unused(survey);
}

// Gives whether any moved pages have lost their last MR.
bool Ledger::release(const SharedPages& pages) {
    const std::size_t before = unused_.size();
    for (auto span = spans_.lower_bound(pages.start()); span != spans_.end() && span->first < pages.end();) {
        if (--span->second.users != 0) {
            ++span;
            continue;
        }
        if (span->second.moved) unused_.push_back(std::move(*span->second.moved));
        span = spans_.erase(span);
    }
    return unused_.size() != before;
}

void Ledger::return_unused(Survey& survey) {
    if (unused_.empty() || survey.areas().empty()) return;
    for (MovedPages& entry : std::exchange(unused_, {})) {
        MovedPages moved = std::move(entry);
        if (return_pages(moved, survey)) {
            count_moved(-1);
        } else {
            unused_.push_back(std::move(moved));
        }
    }
    survey.forget_areas();
}

// Gives whether nothing is left of them.
bool Ledger::return_pages(MovedPages& moved, Survey& survey) const {
    const std::vector<Area> parts = moved.parts(survey.places());
    if (parts.empty()) return moved.move_back(parts, survey.is_single_threaded());
    if (survey.may_have_pins() || std::ranges::any_of(parts, [this](const Area& part) { return is_touched(part); }))
        return false;
    if (survey.can_hold_pages() && moved.move_back(parts, survey.is_single_threaded())) return true;
    for (const Area& part : moved.parts(survey.places())) {
        if (const auto view = part.shared ? moved.map_privately(part) : std::nullopt) moved.leave_file(*view);
    }
    return false;
}

void Ledger::begin_fork() {
    ++forks_;
    Survey survey{*this};
    return_unused(survey);
    if (moved_count_ == 0 || survey.may_have_pins()) return;

    std::map<u64, const Span*> shared;
    for (const auto& [start, span] : spans_) {
        if (span.moved && span.moved->file()->get() >= 0 &&
            std::ranges::any_of(span.moved->parts(survey.places()), &Area::shared)) {
            shared.emplace(start, &span);
        }
    }
    std::vector<SharedPages*> stopped;
    std::vector<SharedPages*> refused;
    for (SharedPages* const mr : mrs_) {
        if (shared.lower_bound(mr->start()) != shared.lower_bound(mr->end()))
            (mr->copy_from_now_on(true) ? stopped : refused).push_back(mr);
    }
    for (const SharedPages* const mr : refused)
        shared.erase(shared.lower_bound(mr->start()), shared.lower_bound(mr->end()));

    // Other threads have run on while the daemon answered.
    survey.forget_areas();
    std::vector<std::pair<const MovedPages*, MovedPages::PrivateView>> views;
    for (const auto& [start, span] : shared) {
        for (const Area& part : span->moved->parts(survey.places())) {
            if (const auto view = part.shared ? span->moved->map_privately(part) : std::nullopt)
                views.emplace_back(&*span->moved, *view);
        }
    }
    // Once this is answered, no copy that began on the old mapping is still writing to the file.
    for (SharedPages* const mr : stopped) mr->copy_from_now_on(false);
    for (const auto& [moved, view] : views) moved->leave_file(view);
}

std::vector<Area> Ledger::shared_areas() const {
    if (moved_count_ == 0) return {};
    std::vector<Area> areas = read_areas();
    if (areas.empty()) {
        for_each_moved([&areas](const MovedPages& moved) {
            std::ranges::copy(moved.likely_shared_parts(), std::back_inserter(areas));
        });
    }
    // On the library path, this process may have mapped a peer's moved pages too.
    std::set<ino_t> own_files{0};
    for_each_moved([&own_files](const MovedPages& moved) { own_files.insert(moved.file()->id().inode); });
    std::erase_if(areas, [&own_files](const Area& area) {
        return area.backing != Backing::moved || !area.shared || !own_files.contains(area.inode);
    });
    return areas;
}

void Ledger::restart_in_child() {
    // The files are the parent's, and nothing in them may be freed.
    for_each_moved([](const MovedPages& moved) { moved.file()->close(); });
    for (auto& [start, span] : spans_) {
        if (span.moved) unused_.push_back(std::move(*span.moved));
    }
    spans_.clear();
    foreign_.clear();
    Survey survey{*this};
    return_unused(survey);
    *this = {};
    ProcReader::close_spares();
}

}  // namespace pvroce::client

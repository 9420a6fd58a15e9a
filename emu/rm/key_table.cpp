#include "emu/rm/key_table.hpp"

#include "emu/abi/limits.hpp"

namespace pvroce::rm {
namespace {

constexpr u32 index_bits = abi::key_slot_bits;
static_assert(abi::limits::mrs + abi::limits::windows <= 1U << index_bits);

}  // namespace

KeyTable::KeyTable() : table_{1, 1U << index_bits, 32 - tag_bits - index_bits} {}

Result<> KeyTable::add(Region& region) {
    const auto id = table_.reserve();
    if (!id) return fail(Cause::limit_reached, "all of the device's keys are in use");
    // A changing tag makes the few generation bits last longer.
    region.grant.key = Key{*id << tag_bits | (next_tag_++ & 0xff)};
    table_.publish(*id, &region);
    return {};
}

void KeyTable::replace(const Region& old, Region& fresh) {
    fresh.grant.key = old.grant.key;
    table_.publish(raw(old.grant.key) >> tag_bits, &fresh);
}

void KeyTable::withdraw(Region& region) {
    const std::lock_guard lock{region.lock};
    table_.erase(raw(region.grant.key) >> tag_bits);
    if (region.kind != RegionKind::fixed) revoke(region);
}

Fault KeyTable::check_changeable(const Region& region, Accessor accessor, const Range& range, u32 access,
                                 mem::Place& place) const {
    const Grant grant = [&region] {
        const std::lock_guard lock{region.lock};
        return region.grant;
    }();
    if (const Fault fault = check_grant(region, grant, accessor, range, access)) return fault;
    const u64 position = grant.position + (range.address - grant.start);
    if (!region.is_window()) {
        place = {&region.layout, position};
        return {};
    }
    if ((access & abi::access::remote) == 0) return {Cause::bad_key, {raw(range.key)}};
    if (region.kind == RegionKind::window_type2 && grant.qpn != accessor.qpn)
        return {Cause::wrong_pd, {raw(range.key)}};
    const Region* const mr = find(grant.parent);
    if (mr == nullptr || mr->kind != RegionKind::fixed) return {Cause::bad_key, {raw(range.key)}};
    place = {&mr->layout, mr->grant.position + (position - mr->grant.start)};
    return check_grant(*mr, mr->grant, accessor, {grant.parent, position, range.length}, abi::access::bind_window);
}

Fault KeyTable::register_fast(Accessor accessor, const FastRegistration& request) const {
    Region* const region = find(request.key);
    if (region == nullptr || region->kind != RegionKind::fast) return {Cause::bad_key, {raw(request.key)}};
    if (region->pd != accessor.pd) return {Cause::wrong_pd, {raw(request.key)}};
    const u64 offset = request.address % page_size;
    const std::lock_guard lock{region->lock};
    if (request.page_shift != u32{std::countr_zero(page_size)} || request.pages > region->layout.page_capacity() ||
        !contains(0, request.pages * page_size, offset, request.length)) {
        return {Cause::bad_binding, {raw(request.key)}};
    }
    // Kernel consumers re-register MRs that they never invalidated, and HCAs let them.
    revoke(*region);
    if (!region->layout.reload_pages(request.directory, request.pages)) {
        return {Cause::bad_page_directory, {raw(request.directory)}};
    }
    region->grant = {.valid = true,
                     .key = request.key,
                     .access = request.access & (abi::access::local_write | abi::access::remote),
                     .start = request.address,
                     .length = request.length,
                     .position = offset};
    return {};
}

Fault KeyTable::bind(Accessor accessor, const abi::WindowBinding& request) const {
    const Fault refused{Cause::bad_binding, {raw(request.window)}};
    Region* const window = find(request.window);
    const RegionKind kind = request.type == 1 ? RegionKind::window_type1 : RegionKind::window_type2;
    if (window == nullptr || window->kind != kind) return refused;
    if (window->pd != accessor.pd) return {Cause::wrong_pd, {raw(request.window)}};
    const std::lock_guard lock{window->lock};
    const bool zero_based = (request.access & abi::access::zero_based) != 0;
    // A withdrawn window must not take hold of an MR again.
    if (find(request.window) != window) return refused;
    if (kind == RegionKind::window_type2 ? window->grant.valid || request.length == 0 : zero_based) return refused;

    if (request.length != 0) {
        Region* const mr = find(request.mr);
        if (mr == nullptr || mr->kind != RegionKind::fixed) return {Cause::bad_key, {raw(request.mr)}};
        const bool writes = (request.access & (abi::access::remote_write | abi::access::remote_atomic)) != 0;
        const u32 needed = abi::access::bind_window | (writes ? abi::access::local_write : 0);
        const Range range{request.mr, request.address, request.length};
        if (const Fault fault = check_grant(*mr, mr->grant, accessor, range, needed)) return fault;
        ++mr->bound_windows;
    }
    revoke(*window);
    window->grant = {.valid = request.length != 0,
                     .key = Key{(raw(request.window) & ~0xffU) | (raw(request.new_key) & 0xff)},
                     .access = request.access & abi::access::remote,
                     .parent = request.mr,
                     .qpn = accessor.qpn,
                     .start = zero_based ? 0 : request.address,
                     .length = request.length,
                     .position = request.address};
    return {};
}

Fault KeyTable::invalidate(Accessor accessor, Key key) const {
    Region* const region = find(key);
    if (region == nullptr) return {Cause::bad_key, {raw(key)}};
    if (region->pd != accessor.pd) return {Cause::wrong_pd, {raw(key)}};
    if (region->kind != RegionKind::fast && region->kind != RegionKind::window_type2) {
        return {Cause::bad_binding, {raw(key)}};
    }
    const std::lock_guard lock{region->lock};
    if (region->grant.valid && region->grant.key != key) return {Cause::bad_key, {raw(key)}};
    revoke(*region);
    return {};
}

void KeyTable::revoke(Region& region) const {
    if (!std::exchange(region.grant.valid, false) || !region.is_window()) return;
    Region* const mr = find(region.grant.parent);
    if (mr != nullptr && mr->kind == RegionKind::fixed && mr->grant.key == region.grant.parent) --mr->bound_windows;
}

}  // namespace pvroce::rm

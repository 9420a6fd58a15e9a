#include "emu/pvrdma/guest_session.hpp"

namespace pvroce::pvrdma {

namespace limits = abi::limits;

GuestSession::GuestSession(const GuestSetup& setup, const mem::SharedRam& ram, queue::EventSink& events)
    : setup_{setup},
      ram_{ram},
      doorbells_{setup.device_context.cores.count()},
      resources_{setup.device_context, {setup.id, events, &doorbells_[0], {}, setup.quota}},
      verbs_{
          resources_,
          {abi::guest_layout, false,
           [&ram](GuestAddress directory, u32 pages) { return mem::RingMemory::from_directory(ram, directory, pages); },
           [this](u32 handle, u8*) -> abi::SharedWord& { return qp_status_[handle]; },
           [this](u32 handle, u8*) -> abi::SharedWord& { return cq_arms_[handle]; }, setup.mapped_doorbells}} {}

GuestSession::~GuestSession() {
    const rm::GidTable::Entries bound = setup_.device_context.device.gids.entries();
    set_gids({});
    for (const rm::GidEntry& entry : bound) {
        if (!entry.gid.is_empty()) release_gid(entry.gid);
    }
}

Result<Awaited> GuestSession::execute(const abi::Request& request, abi::Response& response) {
    using namespace abi;
    auto own = dispatch<CreateContext, DestroyContext, CreateMr, BindGid, UnbindGid>(*this, request, response);
    return own ? std::move(*own) : verbs_.execute(request, response);
}

bool GuestSession::ring(u32 offset, u32 value) {
    const u32 handle = value & PVRDMA_UAR_HANDLE_MASK;
    const auto has = [value](int flag) { return (value & static_cast<u32>(flag)) != 0; };
    rm::Mirror& mirror = setup_.device_context.mirror;
    if (offset == PVRDMA_UAR_SRQ_OFFSET) {
        rm::Srq* const srq = resources_.queues.srqs().find(handle);
        if (srq != nullptr) mirror.sync_srq_receives(*srq);
        return srq != nullptr;
    }
    if (offset == PVRDMA_UAR_CQ_OFFSET) {
        if (resources_.queues.cqs().find(handle) == nullptr) return false;
        const u32 arm =
            (has(PVRDMA_UAR_CQ_ARM) ? abi::cq_arm::any : 0) | (has(PVRDMA_UAR_CQ_ARM_SOL) ? abi::cq_arm::solicited : 0);
        if (arm != 0) cq_arms_[handle].fetch_or(arm);
        return true;
    }
    const u32 status = offset == PVRDMA_UAR_QP_OFFSET && handle < limits::qps ? qp_status_[handle].load() : 0;
    if ((status & abi::qp_status::exists) == 0) return false;
    if ((has(PVRDMA_UAR_QP_SEND) && abi::qp_status::send_needs_doorbell(status)) ||
        (has(PVRDMA_UAR_QP_RECV) && abi::qp_status::recv_needs_doorbell(status))) {
        resources_.context().ring(status & abi::qp_status::core_mask, handle);
        if (has(PVRDMA_UAR_QP_RECV)) mirror.sync_qp_receives();
    }
    return true;
}

Result<abi::HandleReply> GuestSession::run(const abi::CreateContext& /*command*/) {
    PVROCE_LET(context, contexts_.add([](u32 handle) { return std::make_unique<UserContext>(UserContext{handle}); }));
    return abi::HandleReply{context->handle};
}

Result<> GuestSession::run(const abi::DestroyContext& command) {
    PVROCE_TRY(contexts_.get(command.handle));
    contexts_.remove(command.handle);
    return {};
}

Result<abi::CreateMr::Reply> GuestSession::run(const abi::CreateMr& command) {
    auto region = std::make_unique<rm::Region>();
    PVROCE_TRY(describe(command, *region));
    return resources_.regions.add(command.pd, std::move(region)).map(keys_of);
}

Result<> GuestSession::describe(const abi::CreateMr& command, rm::Region& region) const {
    PVROCE_LET(access, checked_mr_access(command.access));
    if (command.flags == abi::CreateMr::physical) {
        if ((access & abi::access::remote) != 0) return fail(Cause::unsupported, "the DMA MR is for local access only");
        region.mpt = {.valid = true, .access = access, .length = ~u64{0}};
        region.layout = mem::Layout{ram_};
        return {};
    }
    if (command.flags == abi::CreateMr::fast_registration) {
        if (command.pages == 0 || command.pages > limits::fast_registration_pages) {
            return fail(Cause::bad_argument, "a fast-registration MR cannot have {} pages", command.pages);
        }
        region.kind = queue::RegionKind::fast;
        region.layout = {ram_, mem::PageList(command.pages)};
        return {};
    }
    if (command.flags != 0) return fail(Cause::bad_argument, "MR flags {:#x} are unknown", command.flags);
    if (command.length == 0 || command.length > limits::guest_mr_bytes ||
        command.start + command.length < command.start) {
        return fail(Cause::bad_argument, "an MR cannot have {} bytes at {:#x}", command.length, command.start);
    }
    const u64 offset = command.start % page_size;
    if (const u64 needed = divide_up(offset + command.length, page_size); command.pages < needed) {
        return fail(Cause::bad_page_directory, "the MR spans {} pages, but lists {}", needed, command.pages);
    }
    PVROCE_LET(pages, mem::load_page_list(ram_, command.directory, command.pages));
    region.mpt = {
        .valid = true, .access = access, .start = command.start, .length = command.length, .position = offset};
    region.layout = {ram_, std::move(pages)};
    return {};
}

Result<> GuestSession::run(const abi::BindGid& command) {
    const rm::Device& device = setup_.device_context.device;
    if (command.type != abi::BindGid::roce_v2) return fail(Cause::unsupported, "only RoCE v2 GIDs are supported");
    if (command.index >= limits::gids || device.gids.at(command.index) != nullptr || command.gid.is_empty() ||
        command.gid.is_multicast()) {
        return fail(Cause::bad_gid, "{} cannot be bound at GID index {}", command.gid.text(), command.index);
    }
    PVROCE_TRY(setup_.claims.claim(device, command.gid));
    if (auto added = setup_.device_context.mirror.add_gid(command.gid); !added) {
        setup_.claims.release(command.gid);
        return added;
    }
    set_gid(command.index, {command.gid, setup_.vlan});
    return {};
}

Result<> GuestSession::run(const abi::UnbindGid& command) {
    const rm::GidEntry* const entry = setup_.device_context.device.gids.at(command.index);
    if (entry == nullptr) return fail(Cause::bad_gid, "{}", explain({Cause::bad_gid, {command.index}}));
    // Its QPs stop using it before another VM can have it.
    const Gid gid = entry->gid;
    set_gid(command.index, {});
    release_gid(gid);
    return {};
}

void GuestSession::release_gid(const Gid& gid) const {
    setup_.device_context.mirror.remove_gid(gid);
    setup_.claims.release(gid);
}

void GuestSession::set_gid(u32 index, const rm::GidEntry& entry) const {
    rm::GidTable::Entries entries = setup_.device_context.device.gids.entries();
    entries.resize(std::max<std::size_t>(entries.size(), index + 1));
    entries[index] = entry;
    set_gids(std::move(entries));
}

void GuestSession::set_gids(rm::GidTable::Entries entries) const {
    rm::Device& device = setup_.device_context.device;
    auto old = device.gids.replace(std::move(entries));
    ++device.gid_changes;
    resources_.cores().retire(std::move(old));
}

}  // namespace pvroce::pvrdma

// A guest's PD on the card, and the MRs in it.
#pragma once

#include "emu/offload/backend_context.hpp"
#include "emu/queue/work_queue.hpp"
#include "emu/rm/region.hpp"

namespace pvroce::offload {

// The DMA MR's lkey. No MR on the card has it, so the card refuses any SGE in which it is left.
inline constexpr Key dma_key{0xffff'ff00};

class Domain final : public rm::BackendData {
public:
    Domain(BackendContext& backend, Tracked<ibv_pd> made) : pd{std::move(made)}, backend_{backend} {}

    Result<> add(rm::Region& region);
    void withdraw(rm::Region& region);
    // Before the PD gets a queue on the card. From then on its DMA MR pins all of the guest's RAM.
    Result<> prepare_for_queues();
    // Brings the MRs behind the DMA MR into line with the RAM.
    Result<> cover_ram();
    // Has the card let go of an MR if some of its pages are no longer the guest's.
    static void release_if_unmapped(rm::Region& region);

    // For the core. `to` has room for the list.
    void translate(const queue::SgeList& sges, ibv_sge* to) const;
    // Copies for QP 1, which has only the DMA MR. The list is long enough.
    QpError gather(const queue::SgeList& sges, Bytes to) const;
    QpError scatter(const queue::SgeList& sges, ConstBytes from) const;

    const Tracked<ibv_pd> pd;

private:
    struct Part {
        std::shared_ptr<const mem::RamRegion> region;
        Tracked<ibv_mr> mr;
        u32 access;
    };
    struct Dma {
        const mem::SharedRam* ram = nullptr;
        u32 access = 0;
        std::vector<Part> parts;
    };

    Result<Tracked<ibv_mr>> pin(Bytes bytes, u64 address, u32 access) const;
    Result<> cover(Dma wanted);
    template <class Copy>
    QpError copy(const queue::SgeList& sges, u64 size, u32 access, Copy move) const;

    BackendContext& backend_;
    u32 dma_mrs_ = 0;
    bool has_queues_ = false;
    // It changes only on the core.
    Dma dma_;
};

inline Domain& domain_of(const rm::Pd& pd) { return rm::priv_of<Domain>(pd); }

}  // namespace pvroce::offload

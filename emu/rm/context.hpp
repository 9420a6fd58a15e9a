// One driver's objects on a device: a guest's, or one context of a host program's.
#pragma once

#include "emu/rm/backend.hpp"
#include "emu/rm/cores.hpp"
#include "emu/rm/device.hpp"
#include "emu/rm/handles.hpp"
#include "emu/rm/qp.hpp"
#include "emu/rm/quota.hpp"
#include "emu/rm/region.hpp"
#include "emu/rm/ring_scan.hpp"

namespace pvroce::rm {

// A device with all that serves it.
struct DeviceContext {
    Device& device;
    Backend& backend;
    Cores& cores;
};

struct ContextSetup {
    // Names the client in incidents.
    u64 id;
    queue::EventSink& events;
    // One for each core.
    abi::Doorbells* doorbells;
    // Eventfds by which the client wakes each core, when it rings from another process.
    std::vector<int> wake_fds;
    Quota quota;
    abi::Runs runs;
    // For the daemon's QP 1, whose frames belong to the runs that they speak for. Poll cores call it.
    std::function<abi::Runs(ConstBytes frame, bool outgoing)> runs_of_frame;
};

// Gives the word that a new queue signals through, from its handle and its first page.
using SignalWord = std::function<abi::SharedWord&(u32 handle, u8* header)>;

// One thread at a time makes and destroys objects. A destroy returns only when no core can touch the object.
class Context {
public:
    Context(DeviceContext device_context, ContextSetup setup);
    Context(const Context&) = delete;
    Context& operator=(const Context&) = delete;
    ~Context();

    [[nodiscard]] Device& device() const { return device_context_.device; }
    [[nodiscard]] Backend& backend() const { return device_context_.backend; }
    [[nodiscard]] queue::EventSink& events() const { return setup_.events; }
    [[nodiscard]] abi::Doorbells& doorbells(u32 core) const { return setup_.doorbells[core]; }
    [[nodiscard]] const std::vector<int>& wake_fds() const { return setup_.wake_fds; }
    [[nodiscard]] u64 id() const { return setup_.id; }
    [[nodiscard]] const abi::Runs& runs() const { return setup_.runs; }
    // Counts the clients that there have been, so that a core can take them in turn.
    [[nodiscard]] u32 serial() const { return serial_; }
    Budget& budget() { return budget_; }

    // The cores that have had any of its QPs. No other core touches its memory.
    [[nodiscard]] CoreSet cores_used() const { return cores_used_; }
    [[nodiscard]] bool speaks_for_runs() const { return static_cast<bool>(setup_.runs_of_frame); }

    // Rings a QP's doorbell from any of the daemon's threads.
    void ring(u32 core, u32 handle) const {
        if (doorbells(core).ring(handle)) device_context_.cores.wake_for(*this, core);
    }

    // For poll cores.
    void answer_doorbells(u32 core) const;
    [[nodiscard]] RingScan& scan(u32 core) { return scans_[core]; }
    void report(Qpn qpn, const QpError& error) const;
    // As report(), but it counts nothing.
    void explain(Qpn qpn, const QpError& error) const { device_context_.cores.report({error, setup_.id, qpn}); }
    [[nodiscard]] diag::Endpoint endpoint(Qpn qpn) const { return {device().name, qpn, setup_.runs}; }
    [[nodiscard]] diag::Endpoint endpoint(Qpn qpn, ConstBytes frame, bool outgoing) const {
        return setup_.runs_of_frame ? diag::Endpoint{device().name, qpn, setup_.runs_of_frame(frame, outgoing)}
                                    : endpoint(qpn);
    }

    Result<u32> create_pd();
    Result<> destroy_pd(u32 handle);

    // The region's kind, grant and layout are set.
    Result<const Region*> add_region(u32 pd_handle, std::unique_ptr<Region> region);
    Result<const Region*> replace_mr(u32 handle, u32 pd_handle, std::unique_ptr<Region> region);
    Result<> destroy_mr(u32 handle) { return destroy_region(mrs, handle); }
    Result<> destroy_window(u32 handle) { return destroy_region(windows, handle); }

    // The queue's memory and ring are set.
    Result<u32> add_cq(std::unique_ptr<Cq> cq, const SignalWord& arm_word);
    // Takes the memory, ring and arm word of `replacement`, unless more than `entries` are unpolled.
    Result<> resize_cq(u32 handle, Cq& replacement, u32 entries);
    Result<> destroy_cq(u32 handle);
    Result<u32> add_srq(u32 pd_handle, std::unique_ptr<Srq> srq);
    Result<> resize_srq(u32 handle, Srq& replacement);
    Result<> destroy_srq(u32 handle);
    // Runs `work` where the queue's state may be touched.
    void with_queue(const SharedQueue& queue, const std::function<void()>& work) const;

    // All but the client, handle, status word, group and charge are set.
    Result<const Qp*> add_qp(QpSetup setup, const SignalWord& status_word);
    Result<> modify_qp(u32 handle, u32 mask, const abi::QpAttributes& wanted);
    Result<abi::QpAttributes> query_qp(u32 handle) const;
    Result<> destroy_qp(u32 handle);
    Result<> attach(u32 handle, const Gid& group);
    Result<> detach(u32 handle, const Gid& group);

    // Fails every QP with a ring in the region.
    void lose(const mem::RamRegion& region);

private:
    // Before the objects, which hold charges on the budget.
    DeviceContext device_context_;
    ContextSetup setup_;
    Budget budget_;
    u32 serial_;
    CoreSet cores_used_ = 0;
    std::vector<RingScan> scans_;

public:
    Handles<Pd> pds{"PD", abi::limits::pds};
    Handles<Region> mrs{"MR", setup_.quota.mrs};
    Handles<Region> windows{"memory window", abi::limits::windows + 1};
    Handles<Cq> cqs{"CQ", setup_.quota.cqs};
    Handles<Srq> srqs{"SRQ", setup_.quota.srqs};
    Handles<Qp> qps{"QP", setup_.quota.qps};

private:
    [[nodiscard]] Result<> permit(diag::Call call, Qpn qpn = {}) const;
    Result<> adopt(u32 pd_handle, Region& region);
    Result<> destroy_region(Handles<Region>& regions, u32 handle);
    void use_core(u32 core);
    std::shared_ptr<AffinityGroup> new_group(u32 core);
    void flush(Qp& qp) const;
    std::shared_ptr<AffinityGroup> common_group(const QpSetup& setup);
    void merge(AffinityGroup& from, const std::shared_ptr<AffinityGroup>& into);
    void join_peer(Qp& qp);
    std::unique_ptr<Qp> withdraw(Qp& qp);
};

}  // namespace pvroce::rm

// One guest's connection. Each 9P message is one SEND, and goes to or comes from this mount's diod.
#pragma once

#include <rdma/rdma_verbs.h>

#include <memory>
#include <thread>

#include "apps/pvroce-9p/jail.hpp"
#include "emu/base/mapping.hpp"

namespace pvroce::ninep {

class Mount {
public:
    // It owns the id from then on, whether it accepts or not.
    Mount(rdma_cm_id* id, const Export& exported) : id_{id, rdma_destroy_ep}, exported_{exported} {}
    Mount(const Mount&) = delete;
    Mount& operator=(const Mount&) = delete;
    ~Mount();

    Result<> accept();

private:
    Result<> prepare();
    [[nodiscard]] Bytes buffer(u64 index) const;
    [[nodiscard]] bool post_receive(u64 index) const;
    void pass_requests() const;
    void pass_replies() const;
    void hang_up() const;

    std::unique_ptr<rdma_cm_id, void (*)(rdma_cm_id*)> id_;
    const Export& exported_;
    Mapping buffers_;
    std::unique_ptr<ibv_mr, int (*)(ibv_mr*)> region_{nullptr, rdma_dereg_mr};
    std::optional<Jail> jail_;
    std::jthread requests_;
    std::jthread replies_;
};

}  // namespace pvroce::ninep

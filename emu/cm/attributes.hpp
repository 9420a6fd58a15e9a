// What librdmacm asks about an id in order to set up its QP, in the structures of the kernel's ABI.
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include "emu/cm/id.hpp"

namespace pvroce::cm {

ib_uverbs_ah_attr address_vector(const Path& path, const QpParameters& qp);
// The id's addresses and its path record, as far as they are known yet.
rdma_ucm_query_route_resp describe_route(const CmId& id, u64 node_guid);
// The attributes and their mask with which ibv_modify_qp takes the id's QP to that state.
Result<ib_uverbs_qp_attr> qp_attributes(const CmId& id, u32 qp_state);

}  // namespace pvroce::cm

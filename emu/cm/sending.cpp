// The CM messages that a program's calls send, and their resending.
#include <infiniband/verbs.h>

#include "emu/cm/connection_manager.hpp"

namespace pvroce::cm {
namespace {

using wire::CmMessage;
using wire::Mad;

// What Linux asks of its peers: 4.3 s for each answer, and 15 more tries.
constexpr u32 cm_timeout = 20;
constexpr u32 cm_retries = 15;
constexpr u8 most_qp_retries = 7;
// The device's local_ca_ack_delay.
constexpr u8 ack_delay = 15;

template <class Parameters>
Result<ConstBytes> private_data_of(const Parameters& parameters, u32 room) {
    if (parameters.private_data_len <= room) return ConstBytes{parameters.private_data, parameters.private_data_len};
    return fail(Cause::bad_argument, "{} bytes of private data are too many: this message holds {}",
                parameters.private_data_len, room);
}

Failure wrong_state(std::string_view call) {
    return fail(Cause::bad_argument, "{} does not suit the state of this rdma_cm id", call);
}

void describe_connection(Mad& mad, const CmId& id, const rdma_ucm_conn_param& parameters, u64 guid) {
    const CmTerms& terms = id.terms;
    mad.set(wire::cm::req::service, id.service())
        .set(wire::cm::req::guid, bytes_of(guid))
        .set(wire::cm::req::qpn, terms.local_qpn)
        .set(wire::cm::req::responder_resources, parameters.responder_resources)
        .set(wire::cm::req::initiator_depth, parameters.initiator_depth)
        .set(wire::cm::req::remote_cm_timeout, cm_timeout)
        .set(wire::cm::req::flow_control, parameters.flow_control != 0 ? 1 : 0)
        .set(wire::cm::req::starting_psn, terms.rq_psn)
        .set(wire::cm::req::local_cm_timeout, cm_timeout)
        .set(wire::cm::req::retry_count, terms.retry_count)
        .set(wire::cm::req::pkey, abi::default_pkey)
        .set(wire::cm::req::path_mtu, abi::mtu_code(id.path.mtu))
        .set(wire::cm::req::rnr_retry, std::min(parameters.rnr_retry_count, most_qp_retries))
        .set(wire::cm::req::cm_retries, cm_retries)
        .set(wire::cm::req::srq, parameters.srq != 0 ? 1 : 0)
        .set(wire::cm::req::both_lids, ~0U)
        .set(wire::cm::req::local_gid, id.path.source.bytes)
        .set(wire::cm::req::remote_gid, id.path.dest.bytes)
        .set(wire::cm::req::flow_label, terms.flow_label)
        .set(wire::cm::req::traffic_class, terms.traffic_class)
        .set(wire::cm::req::hop_limit, address_of(id.path, terms).grh.hop_limit)
        .set(wire::cm::req::ack_timeout, ack_timeout_for(terms.packet_life_time, ack_delay));
}

Mad sidr_reply(const CmId& id, wire::cm::SidrStatus status, ConstBytes private_data) {
    return Mad{CmMessage::sidr_rep, id.transaction}
        .set(wire::cm::local_id, id.remote_id)
        .set(wire::cm::sidr_rep::status, raw(status))
        .set(wire::cm::sidr_rep::qpn, id.terms.local_qpn)
        .set(wire::cm::sidr_rep::service, id.service())
        .set(wire::cm::sidr_rep::qkey, id.terms.qkey)
        .set(wire::cm::sidr_rep::private_data, private_data);
}

}  // namespace

Mad ConnectionManager::message(const CmId& id, CmMessage type) {
    return Mad{type, id.transaction}.set(wire::cm::local_id, id.handle).set(wire::cm::remote_id, id.remote_id);
}

Result<> ConnectionManager::run(CmId& id, const rdma_ucm_connect& command) {
    const rdma_ucm_conn_param& parameters = command.conn_param;
    if (id.state != CmState::route_resolved || parameters.valid == 0) return wrong_state("rdma_connect");
    const wire::ByteField field = id.is_datagram ? wire::cm::sidr_req::private_data : wire::cm::req::private_data;
    PVROCE_LET(private_data, private_data_of(parameters, field.size - wire::IpHeader::size));
    id.transaction = random_();
    Mad mad = message(id, id.is_datagram ? CmMessage::sidr_req : CmMessage::req);
    if (id.is_datagram) {
        mad.set(wire::cm::sidr_req::pkey, abi::default_pkey).set(wire::cm::sidr_req::service, id.service());
    } else {
        id.terms.local_qpn = parameters.qp_num & mask_24_bits;
        id.terms.retry_count = std::min(parameters.retry_count, most_qp_retries);
        id.terms.flow_label = random_() & 0xfffff;
        describe_connection(mad, id, parameters, router_.device().mac.guid());
    }
    mad.set(field, wire::IpHeader{id.local.gid, id.remote.gid, id.local.port}.bytes())
        .set({field.byte + wire::IpHeader::size, field.size - wire::IpHeader::size}, private_data);
    send_until_answered(id, mad, CmState::req_sent);
    return {};
}

Result<> ConnectionManager::run(CmId& id, const rdma_ucm_accept& command) {
    const rdma_ucm_conn_param& parameters = command.conn_param;
    // The active side confirms with this, once its QP is ready.
    if (id.state == CmState::rep_received) {
        send_once(id, message(id, CmMessage::rtu), CmState::established);
        return {};
    }
    if (id.state != CmState::req_received || parameters.valid == 0) return wrong_state("rdma_accept");
    PVROCE_LET(private_data,
               private_data_of(parameters,
                               (id.is_datagram ? wire::cm::sidr_rep::private_data : wire::cm::rep::private_data).size));
    id.uid = command.uid;
    id.terms.local_qpn = parameters.qp_num & mask_24_bits;
    if (id.is_datagram) {
        send_once(id, sidr_reply(id, wire::cm::SidrStatus::success, private_data), CmState::timewait);
        return {};
    }
    id.terms.responder_resources = parameters.responder_resources;
    id.terms.initiator_depth = parameters.initiator_depth;
    Mad mad = message(id, CmMessage::rep);
    mad.set(wire::cm::rep::qpn, id.terms.local_qpn)
        .set(wire::cm::rep::starting_psn, id.terms.rq_psn)
        .set(wire::cm::rep::responder_resources, parameters.responder_resources)
        .set(wire::cm::rep::initiator_depth, parameters.initiator_depth)
        .set(wire::cm::rep::target_ack_delay, ack_delay)
        .set(wire::cm::rep::flow_control, parameters.flow_control != 0 ? 1 : 0)
        .set(wire::cm::rep::rnr_retry, std::min(parameters.rnr_retry_count, most_qp_retries))
        .set(wire::cm::rep::srq, parameters.srq != 0 ? 1 : 0)
        .set(wire::cm::rep::guid, bytes_of(router_.device().mac.guid()))
        .set(wire::cm::rep::private_data, private_data);
    send_until_answered(id, mad, CmState::rep_sent);
    return {};
}

Result<> ConnectionManager::run(CmId& id, const rdma_ucm_reject& command) {
    if (id.state != CmState::req_received && id.state != CmState::rep_received && id.state != CmState::rep_sent) {
        return wrong_state("rdma_reject");
    }
    PVROCE_LET(private_data,
               private_data_of(command,
                               (id.is_datagram ? wire::cm::sidr_rep::private_data : wire::cm::rej::private_data).size));
    reject(id, command.reason != 0 ? wire::cm::Reason{command.reason} : wire::cm::Reason::consumer, private_data);
    return {};
}

Result<> ConnectionManager::run(CmId& id, const rdma_ucm_disconnect& /*command*/) {
    if (id.state < CmState::req_sent || id.is_datagram) return wrong_state("rdma_disconnect");
    // The passive side can see data, and finish, before the RTU arrives.
    if (id.state == CmState::rep_sent) id.state = CmState::established;
    if (id.state == CmState::established || id.state == CmState::dreq_received) hang_up(id);
    return {};
}

Result<> ConnectionManager::run(CmId& id, const rdma_ucm_notify& command) {
    if (command.event == IBV_EVENT_COMM_EST && id.state == CmState::established)
        return Failure{Error{Cause::none, EISCONN, {}}};
    if (command.event != IBV_EVENT_COMM_EST || id.state != CmState::rep_sent) return wrong_state("rdma_notify");
    id.timer.cancel();
    id.state = CmState::established;
    post(id, CmEventType::established);
    return {};
}

void ConnectionManager::send_once(CmId& id, const Mad& mad, CmState next) {
    id.timer.cancel();
    id.state = next;
    id.last_sent = mad;
    if (next == CmState::timewait) enter_timewait(id);
    send_(id.path, mad);
}

void ConnectionManager::send_until_answered(CmId& id, const Mad& mad, CmState next) {
    send_once(id, mad, next);
    id.resends = 0;
    id.timer.start(timing_.first_wait);
}

void ConnectionManager::reject(CmId& id, wire::cm::Reason reason, ConstBytes private_data) {
    if (id.is_datagram)
        return send_once(id, sidr_reply(id, wire::cm::SidrStatus::rejected, private_data), CmState::timewait);
    const wire::cm::Subject subject = id.state == CmState::req_received   ? wire::cm::Subject::req
                                      : id.state == CmState::rep_received ? wire::cm::Subject::rep
                                                                          : wire::cm::Subject::other;
    Mad mad = message(id, CmMessage::rej);
    mad.set(wire::cm::rej::message, raw(subject))
        .set(wire::cm::rej::reason, raw(reason))
        .set(wire::cm::rej::private_data, private_data);
    // The peer has not told us its id, so it finds the connection by our GUID.
    if (reason == wire::cm::Reason::timeout)
        mad.set(wire::cm::rej::info_length, sizeof(u64))
            .set(wire::cm::rej::guid, bytes_of(router_.device().mac.guid()));
    send_once(id, mad, CmState::timewait);
}

// Ends the exchange from whatever state it is in.
void ConnectionManager::hang_up(CmId& id) {
    switch (id.state) {
    case CmState::resolving: return id.timer.cancel();
    case CmState::req_sent:
        if (id.is_datagram) return id.timer.cancel();
        return reject(id, wire::cm::Reason::timeout);
    case CmState::req_received:
    case CmState::rep_sent:
    case CmState::rep_received: return reject(id, wire::cm::Reason::consumer);
    case CmState::established:
        id.transaction = random_();
        return send_until_answered(
            id, message(id, CmMessage::dreq).set(wire::cm::dreq::remote_qpn, id.terms.remote_qpn), CmState::dreq_sent);
    case CmState::dreq_received: return send_once(id, message(id, CmMessage::drep), CmState::timewait);
    default: return;
    }
}

void ConnectionManager::enter_timewait(CmId& id) const {
    id.state = CmState::timewait;
    id.timer.start(timing_.timewait);
}

void ConnectionManager::on_timer(CmId& id) {
    if (id.state == CmState::resolving) return resolve(id);
    if (id.state == CmState::timewait) {
        id.state = CmState::closed;
        const CmMessage last = id.last_sent.message();
        if (last == CmMessage::dreq || last == CmMessage::drep) post(id, CmEventType::timewait_exit);
        if (id.channel == nullptr) erase(id);
    } else if (id.resends++ < cm_retries) {
        id.timer.start(std::min(timing_.first_wait * (1U << id.resends), timing_.longest_wait));
        send_(id.path, id.last_sent);
    } else {
        post(id, id.state == CmState::dreq_sent ? CmEventType::disconnected : CmEventType::unreachable, -ETIMEDOUT);
        enter_timewait(id);
    }
}

}  // namespace pvroce::cm

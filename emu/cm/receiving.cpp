// The CM messages that peers send. Any of them may be a repeat, or for a connection that has gone.
#include "emu/cm/connection_manager.hpp"

namespace pvroce::cm {
namespace {

using wire::CmMessage;
using wire::Mad;

template <class Parameters>
void attach(Parameters& parameters, ConstBytes private_data) {
    std::ranges::copy(private_data, parameters.private_data);
    parameters.private_data_len = static_cast<u8>(private_data.size());
}

// One side's responder resources are the other's initiator depth.
rdma_ucm_conn_param take_terms(CmTerms& terms, const Mad& mad, bool is_req) {
    terms.remote_qpn = mad.get(is_req ? wire::cm::req::qpn : wire::cm::rep::qpn);
    terms.sq_psn = mad.get(is_req ? wire::cm::req::starting_psn : wire::cm::rep::starting_psn);
    terms.rnr_retry = mad.get<u8>(is_req ? wire::cm::req::rnr_retry : wire::cm::rep::rnr_retry);
    constexpr u8 most = abi::limits::outstanding_reads;
    terms.responder_resources =
        std::min(mad.get<u8>(is_req ? wire::cm::req::initiator_depth : wire::cm::rep::initiator_depth), most);
    terms.initiator_depth =
        std::min(mad.get<u8>(is_req ? wire::cm::req::responder_resources : wire::cm::rep::responder_resources), most);
    return {.qp_num = terms.remote_qpn,
            .srq = mad.get<u8>(is_req ? wire::cm::req::srq : wire::cm::rep::srq),
            .responder_resources = terms.responder_resources,
            .initiator_depth = terms.initiator_depth,
            .flow_control = mad.get<u8>(is_req ? wire::cm::req::flow_control : wire::cm::rep::flow_control),
            .retry_count = terms.retry_count,
            .rnr_retry_count = terms.rnr_retry};
}

std::optional<wire::cm::Reason> objection_to(const Mad& req, const Path& back) {
    const u32 mtu = req.get(wire::cm::req::path_mtu);
    if (req.get(wire::cm::req::transport) != 0) return wire::cm::Reason::invalid_transport;
    if (mtu == 0 || mtu > abi::mtu_code(back.mtu)) return wire::cm::Reason::invalid_mtu;
    if (load<Gid>(req.get(wire::cm::req::local_gid).data()) != back.dest ||
        load<Gid>(req.get(wire::cm::req::remote_gid).data()) != back.source) {
        return wire::cm::Reason::invalid_gid;
    }
    return std::nullopt;
}

Mad answer_to(const Mad& mad, CmMessage type) {
    return Mad{type, mad.transaction()}
        .set(wire::cm::local_id, mad.get(wire::cm::remote_id))
        .set(wire::cm::remote_id, mad.get(wire::cm::local_id));
}

}  // namespace

void ConnectionManager::receive(const Path& back, const Mad& mad) {
    const CmMessage type = mad.message();
    if (type == CmMessage::req || type == CmMessage::sidr_req) return on_request(back, mad, Clock::now());
    CmId* const found = find_addressee(back, mad);
    if (found == nullptr) return on_stray(back, mad);
    CmId& id = *found;
    if (type == CmMessage::sidr_rep) return on_sidr_rep(id, mad);
    if (type == CmMessage::rep) return on_rep(id, mad);
    if (type == CmMessage::rej) return on_rej(id, mad);
    if (type == CmMessage::dreq) return on_dreq(id, mad);
    if (type == CmMessage::mra) {
        // The peer is alive, and its program is slow.
        id.resends = std::min(id.resends, 4U);
    } else if (type == CmMessage::rtu && id.state == CmState::rep_sent) {
        id.timer.cancel();
        id.state = CmState::established;
        post(id, CmEventType::established);
    } else if (type == CmMessage::drep && id.state == CmState::dreq_sent) {
        post(id, CmEventType::disconnected);
        enter_timewait(id);
    }
}

CmId* ConnectionManager::find_addressee(const Path& back, const Mad& mad) const {
    const bool is_sidr = mad.message() == CmMessage::sidr_rep;
    const u32 sender = mad.get(wire::cm::local_id);
    const auto found = ids_.find(is_sidr ? sender : mad.get(wire::cm::remote_id));
    if (found == ids_.end()) {
        // A peer that gives up before our REP does not know our id.
        const auto request = requests_.find({back.dest, sender});
        return mad.message() == CmMessage::rej && request != requests_.end() ? request->second : nullptr;
    }
    CmId& id = *found->second;
    const bool is_peer = id.state >= CmState::req_sent && id.path.dest == back.dest && id.is_datagram == is_sidr &&
                         (id.state == CmState::req_sent || id.remote_id == sender);
    return is_peer ? &id : nullptr;
}

void ConnectionManager::on_stray(const Path& back, const Mad& mad) const {
    if (mad.message() == CmMessage::dreq) send_(back, answer_to(mad, CmMessage::drep));
    if (mad.message() == CmMessage::rep) {
        send_(back, answer_to(mad, CmMessage::rej)
                        .set(wire::cm::rej::message, raw(wire::cm::Subject::rep))
                        .set(wire::cm::rej::reason, raw(wire::cm::Reason::invalid_id)));
    }
}

void ConnectionManager::await_listener(const Path& back, const Mad& mad, Time came) {
    constexpr std::size_t most_waiting = 1024;
    constexpr std::chrono::milliseconds retry_interval{5};
    if (Clock::now() - came >= timing_.listener_grace || early_requests_.size() == most_waiting) {
        return refuse(back, mad, wire::cm::Reason::invalid_service);
    }
    early_requests_.push_back({back, mad, came});
    if (!early_timer_.running()) early_timer_.start(retry_interval);
}

void ConnectionManager::retry_early_requests() {
    for (const EarlyRequest& early : std::exchange(early_requests_, {})) on_request(early.back, early.mad, early.came);
}

void ConnectionManager::on_request(const Path& back, const Mad& mad, Time came) {
    const bool is_req = mad.message() == CmMessage::req;
    const std::pair key{back.dest, mad.get(wire::cm::local_id)};
    if (const auto known = requests_.find(key); known != requests_.end() && known->second->state != CmState::closed) {
        return on_repeated_request(*known->second, mad);
    }
    const ConstBytes private_data = mad.get(is_req ? wire::cm::req::private_data : wire::cm::sidr_req::private_data);
    const auto header = wire::IpHeader::parse(private_data);
    CmId* const listener = header ? find_listener(mad.get<u64>(wire::cm::req::service), back.source) : nullptr;
    if (listener == nullptr || listener->is_datagram == is_req) return await_listener(back, mad, came);
    if (const auto objection = is_req ? objection_to(mad, back) : std::nullopt) return refuse(back, mad, *objection);
    // The peer will ask again, by when there may be room.
    if (listener->waiting >= listener->backlog || listener->channel->ids.size() >= most_ids_in_a_channel) return;

    CmId& id = add_id(*listener->channel, listener->port_space);
    requests_[key] = &id;
    id.is_passive = true;
    id.state = CmState::req_received;
    id.local = {back.source, listener->local.port};
    id.remote = {header->source, header->source_port};
    id.path = back;
    id.remote_id = key.second;
    id.transaction = mad.transaction();
    rdma_ucm_event_resp body{listener->uid, id.handle, raw(CmEventType::connect_request)};
    if (is_req) {
        id.path.mtu = abi::mtu_bytes(mad.get(wire::cm::req::path_mtu));
        id.terms.retry_count = mad.get<u8>(wire::cm::req::retry_count);
        id.terms.flow_label = mad.get(wire::cm::req::flow_label);
        id.terms.traffic_class = mad.get<u8>(wire::cm::req::traffic_class);
        // The request's timeout already allows for its sender's delay.
        id.terms.packet_life_time = life_time_within(mad.get<u8>(wire::cm::req::ack_timeout));
        id.terms.ack_timeout = id.terms.packet_life_time + 1;
        body.param.conn = take_terms(id.terms, mad, true);
        attach(body.param.conn, private_data.subspan(wire::IpHeader::size));
    } else {
        body.param.ud = {};
        attach(body.param.ud, private_data.subspan(wire::IpHeader::size));
    }
    ++listener->waiting;
    listener->channel->push({listener->handle, 0, body});
}

void ConnectionManager::refuse(const Path& back, const Mad& request, wire::cm::Reason reason) const {
    if (request.message() == CmMessage::req)
        return send_(back, answer_to(request, CmMessage::rej).set(wire::cm::rej::reason, raw(reason)));
    send_(back, Mad{CmMessage::sidr_rep, request.transaction()}
                    .set(wire::cm::local_id, request.get(wire::cm::local_id))
                    .set(wire::cm::sidr_rep::status, raw(wire::cm::SidrStatus::unsupported))
                    .set(wire::cm::sidr_rep::service, request.get<u64>(wire::cm::sidr_req::service)));
}

void ConnectionManager::on_repeated_request(CmId& id, const Mad& mad) {
    const CmMessage last = id.last_sent.message();
    if (id.state == CmState::req_received) {
        // About a minute, as Linux asks for.
        constexpr u32 patience = 24;
        if (!id.is_datagram) send_(id.path, message(id, CmMessage::mra).set(wire::cm::mra::service_timeout, patience));
    } else if (id.state == CmState::rep_sent || last == CmMessage::rej || last == CmMessage::sidr_rep) {
        send_(id.path, id.last_sent);
    } else if (id.state == CmState::timewait) {
        refuse(id.path, mad, wire::cm::Reason::stale);
    }
}

void ConnectionManager::on_rep(CmId& id, const Mad& mad) {
    if (id.is_passive) return;
    if (id.state != CmState::req_sent) {
        const CmMessage last = id.last_sent.message();
        if (last == CmMessage::rtu || last == CmMessage::rej) send_(id.path, id.last_sent);
        return;
    }
    id.timer.cancel();
    id.state = CmState::rep_received;
    id.remote_id = mad.get(wire::cm::local_id);
    id.terms.ack_timeout = ack_timeout_for(id.terms.packet_life_time, mad.get<u8>(wire::cm::rep::target_ack_delay));
    rdma_ucm_event_resp body{};
    body.param.conn = take_terms(id.terms, mad, false);
    attach(body.param.conn, mad.get(wire::cm::rep::private_data));
    post(id, CmEventType::connect_response, 0, body);
}

void ConnectionManager::on_rej(CmId& id, const Mad& mad) {
    if (id.state >= CmState::dreq_received) return;
    rdma_ucm_event_resp body{};
    attach(body.param.conn, mad.get(wire::cm::rej::private_data));
    post(id, id.state == CmState::dreq_sent ? CmEventType::disconnected : CmEventType::rejected,
         mad.get<int>(wire::cm::rej::reason), body);
    enter_timewait(id);
}

void ConnectionManager::on_dreq(CmId& id, const Mad& mad) {
    if (id.state < CmState::rep_sent || mad.get(wire::cm::dreq::remote_qpn) != id.terms.local_qpn) return;
    if (id.state >= CmState::dreq_received) return on_stray(id.path, mad);
    // The peer had connected, though its RTU was lost.
    if (id.state == CmState::rep_sent) post(id, CmEventType::established);
    post(id, CmEventType::disconnected);
    id.transaction = mad.transaction();
    id.timer.cancel();
    // The DREP waits until the program has stopped its QP, or until the peer asks again.
    if (std::exchange(id.state, CmState::dreq_received) == CmState::dreq_sent) hang_up(id);
}

void ConnectionManager::on_sidr_rep(CmId& id, const Mad& mad) {
    if (id.state != CmState::req_sent) return;
    id.timer.cancel();
    id.state = CmState::closed;
    const int status = mad.get<int>(wire::cm::sidr_rep::status);
    rdma_ucm_event_resp body{};
    body.param.ud = {mad.get(wire::cm::sidr_rep::qpn), mad.get(wire::cm::sidr_rep::qkey),
                     address_of(id.path, id.terms)};
    attach(body.param.ud, mad.get(wire::cm::sidr_rep::private_data));
    post(id, status == 0 ? CmEventType::established : CmEventType::unreachable, status, body);
}

}  // namespace pvroce::cm

// Builds the CM's messages from a connection's state, and reads the peer's. Nothing here sends or changes a state.
#pragma once

#include "emu/cm/connection.hpp"

namespace pvroce::cm {

// How often an unanswered message is sent again. It is the most that a REQ's Max CM Retries field can hold.
inline constexpr u32 max_cm_retries = 15;

// How many bytes of a program's private data a REQ, REP, REJ, SIDR_REQ or SIDR_REP holds.
u32 private_data_room(wire::CmMessage type);

// A message with only the connection's transaction id and communication ids, which is all of an RTU or a DREP.
wire::Mad make_message(const CmConnection& connection, wire::CmMessage type);
wire::Mad make_req(const CmConnection& connection, const wire::IpHeader& addresses, const Offer& offer, u64 guid);
wire::Mad make_rep(const CmConnection& connection, const Offer& offer, u64 guid);
wire::Mad make_rej(const CmConnection& connection, wire::cm::Reason reason, ConstBytes private_data, u64 guid);
wire::Mad make_mra(const CmConnection& connection);
wire::Mad make_dreq(const CmConnection& connection);
wire::Mad make_sidr_req(const CmConnection& connection, const wire::IpHeader& addresses, ConstBytes private_data);
wire::Mad make_sidr_rep(const CmConnection& connection, wire::cm::SidrStatus status, ConstBytes private_data);

// These answer a message from its own fields, for when there is no connection to build the answer from.
wire::Mad make_answer(const wire::Mad& received, wire::CmMessage type);
// Gives a REJ for a REQ or a REP, and a SIDR_REP for a SIDR_REQ.
wire::Mad make_refusal(const wire::Mad& received, wire::cm::Reason reason);

// Why a REQ that came by that path cannot be accepted, whoever listens.
std::optional<wire::cm::Reason> check_req(const wire::Mad& req, const Path& back);
// These take the peer's terms into the connection. The offer is as the local program is to see it, with responder
// resources and initiator depth exchanged, and its private data points into the message.
Offer read_req(CmConnection& connection, const wire::Mad& req);
Offer read_rep(CmConnection& connection, const wire::Mad& rep);

}  // namespace pvroce::cm

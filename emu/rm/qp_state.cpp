#include "emu/rm/qp_state.hpp"

#include "emu/base/fail.hpp"
#include "emu/rm/device.hpp"

namespace pvroce::rm {
namespace {

using abi::QpAttributes;
using abi::QpState;
using abi::QpType;
using Reason = Refusal::Reason;
namespace bit = abi::qp_mask;

struct Transition {
    u32 required = 0;
    u32 optional = 0;
};

// The attributes that exist at all for a type of QP.
u32 attributes_of(QpType type) {
    constexpr u32 common = bit::state | bit::current_state | bit::notify_drained | bit::pkey_index | bit::sq_psn;
    constexpr u32 connected =
        common | bit::port | bit::access | bit::address | bit::path_mtu | bit::rq_psn | bit::dest_qpn;
    switch (type) {
    case QpType::gsi: return common | bit::qkey;
    case QpType::ud: return common | bit::qkey | bit::port;
    case QpType::uc: return connected;
    case QpType::rc: break;
    }
    return connected | bit::timeout | bit::retry_count | bit::rnr_retry | bit::min_rnr_timer | bit::max_rd_atomic |
           bit::max_dest_rd_atomic;
}

std::optional<Transition> find_transition(QpState from, QpState to) {
    using enum QpState;
    constexpr u32 initial = bit::pkey_index | bit::port | bit::access | bit::qkey;
    constexpr u32 retries = bit::timeout | bit::retry_count | bit::rnr_retry | bit::max_rd_atomic;
    constexpr u32 while_sending = bit::current_state | bit::access | bit::qkey | bit::min_rnr_timer;
    if (to == reset || to == error) return Transition{};
    if (from == reset && to == init) return Transition{initial, 0};
    if (from == init && to == init) return Transition{0, initial};
    if (from == init && to == rtr) {
        return Transition{
            bit::address | bit::path_mtu | bit::dest_qpn | bit::rq_psn | bit::max_dest_rd_atomic | bit::min_rnr_timer,
            bit::access | bit::pkey_index | bit::qkey};
    }
    if (from == rtr && to == rts) return Transition{bit::sq_psn | retries, while_sending};
    if ((from == rts || from == sqd || from == sqe) && to == rts) return Transition{0, while_sending};
    if (from == rts && to == sqd) return Transition{0, bit::notify_drained};
    if (from == sqd && to == sqd) {
        return Transition{0, initial | retries | bit::address | bit::max_dest_rd_atomic | bit::min_rnr_timer};
    }
    return std::nullopt;
}

// Copies the attributes that the mask names, and notes the first one that is out of range.
class Merger {
public:
    Merger(const QpAttributes& wanted, QpChange& change, Refusal& refusal)
        : wanted_{wanted}, change_{change}, refusal_{refusal} {}

    template <class Field>
    void take(u32 name, Field QpAttributes::* field, u32 lowest, u32 highest) {
        if ((change_.mask & name) == 0) return;
        const u32 value = change_.attributes.*field = wanted_.*field;
        if (refusal_ || (value >= lowest && value <= highest)) return;
        refusal_ = {Reason::value, refusal_.from, refusal_.to, name, value, lowest, highest};
    }

private:
    const QpAttributes& wanted_;
    QpChange& change_;
    Refusal& refusal_;
};

void merge_values(const Device& device, const QpAttributes& wanted, QpChange& change, Refusal& refusal) {
    Merger merger{wanted, change, refusal};
    merger.take(bit::notify_drained, &QpAttributes::notify_drained, 0, 255);
    merger.take(bit::access, &QpAttributes::access, 0, ~0U);
    merger.take(bit::pkey_index, &QpAttributes::pkey_index, 0, 0);
    merger.take(bit::port, &QpAttributes::port, 1, 1);
    merger.take(bit::qkey, &QpAttributes::qkey, 0, ~0U);
    merger.take(bit::path_mtu, &QpAttributes::path_mtu, 1, abi::mtu_code(device.mtu));
    merger.take(bit::timeout, &QpAttributes::timeout, 0, 31);
    merger.take(bit::retry_count, &QpAttributes::retry_count, 0, 7);
    merger.take(bit::rnr_retry, &QpAttributes::rnr_retry, 0, 7);
    merger.take(bit::min_rnr_timer, &QpAttributes::min_rnr_timer, 0, 31);
    merger.take(bit::max_rd_atomic, &QpAttributes::max_rd_atomic, 0, abi::limits::outstanding_reads);
    merger.take(bit::max_dest_rd_atomic, &QpAttributes::max_dest_rd_atomic, 0, abi::limits::outstanding_reads);
    merger.take(bit::dest_qpn, &QpAttributes::dest_qpn, 0, mask_24_bits);
    // Programs pass random 32-bit numbers, and HCAs take the low 24 bits.
    merger.take(bit::rq_psn, &QpAttributes::rq_psn, 0, ~0U);
    merger.take(bit::sq_psn, &QpAttributes::sq_psn, 0, ~0U);
}

std::string attribute_names(u32 mask) {
    constexpr std::array names{"STATE",
                               "CUR_STATE",
                               "EN_SQD_ASYNC_NOTIFY",
                               "ACCESS_FLAGS",
                               "PKEY_INDEX",
                               "PORT",
                               "QKEY",
                               "AV",
                               "PATH_MTU",
                               "TIMEOUT",
                               "RETRY_CNT",
                               "RNR_RETRY",
                               "RQ_PSN",
                               "MAX_QP_RD_ATOMIC",
                               "ALT_PATH",
                               "MIN_RNR_TIMER",
                               "SQ_PSN",
                               "MAX_DEST_RD_ATOMIC",
                               "PATH_MIG_STATE",
                               "CAP",
                               "DEST_QPN"};
    std::string text;
    for (; mask != 0; mask &= mask - 1) {
        const auto index = static_cast<u32>(std::countr_zero(mask));
        text += text.empty() ? "" : ", ";
        text += index < names.size() ? fmt::format("IBV_QP_{}", names[index]) : fmt::format("bit {}", index);
    }
    return text;
}

}  // namespace

Refusal plan_change(const Device& device, QpType type, const QpAttributes& current, u32 mask,
                    const QpAttributes& wanted, QpChange& change) {
    const QpState from = current.state;
    const QpState to = (mask & bit::state) != 0 ? wanted.state : from;
    const auto transition = find_transition(from, to);
    if (!transition) return {Reason::transition, from, to};
    if (from == QpState::sqd && current.sq_draining != 0 && to == QpState::sqd) return {Reason::draining, from, to};
    const u32 required = transition->required & attributes_of(type);
    const u32 allowed = required | bit::state | (transition->optional & attributes_of(type));
    if ((required & ~mask) != 0) return {Reason::missing, from, to, required & ~mask};
    if ((mask & ~allowed) != 0) return {Reason::unexpected, from, to, mask & ~allowed};

    change.mask = mask;
    change.attributes = to == QpState::reset ? QpAttributes{} : current;
    change.attributes.state = to;
    change.attributes.notify_drained = 0;
    Refusal refusal{Reason::none, from, to};
    merge_values(device, wanted, change, refusal);
    if (refusal || (mask & bit::address) == 0) return refusal;

    const abi::AddressAttributes& address = change.attributes.address = wanted.address;
    const GidEntry* const source = device.gids.at(address.sgid_index);
    if (source == nullptr) return {Reason::empty_gid, from, to, 0, address.sgid_index};
    if (source->gid.is_ipv4() != address.dgid.is_ipv4())
        return {Reason::mixed_families, from, to, 0, address.sgid_index};
    change.source = *source;
    return {};
}

Failure Refusal::failure() const {
    const std::string step = fmt::format("going from {} to {}", qp_state_name(raw(from)), qp_state_name(raw(to)));
    switch (reason) {
    case Reason::missing: return fail(Cause::bad_qp_attribute, "{} needs {}", step, attribute_names(mask));
    case Reason::unexpected: {
        const bool lacking = (mask & (bit::alternate_path | bit::migration_state | bit::capacity)) != 0;
        return fail(lacking ? Cause::unsupported : Cause::bad_qp_attribute, "{} cannot set {}", step,
                    attribute_names(mask));
    }
    case Reason::value:
        return fail(Cause::bad_qp_attribute, "{} is {}, and must be from {} to {}", attribute_names(mask), value,
                    lowest, highest);
    case Reason::empty_gid: return fail(Cause::bad_gid, "{}", explain({Cause::bad_gid, {value}}));
    case Reason::mixed_families:
        return fail(Cause::bad_gid, "GID index {} and the destination GID are not both IPv4 or both IPv6", value);
    case Reason::draining: return fail(Cause::object_in_use, "the send queue has not drained yet");
    default: return fail(Cause::bad_qp_transition, "{} is not allowed", step);
    }
}

}  // namespace pvroce::rm

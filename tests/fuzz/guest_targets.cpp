// Command sequences, rings and WQEs, and received packets.
#include "tests/fuzz/guests.hpp"

namespace pvroce::fuzz {
namespace {

void perform(Guests& guests, const Script& script, GuestAction limit) {
    for (const Step& each : script) guests.act(GuestAction{static_cast<u8>(each.action % raw(limit))}, each);
}

void run_rings(const Script& script) {
    Guests guests{script.size() % 2 != 0};
    perform(guests, script, GuestAction::command);
    guests.finish();
}

std::vector<Script> ring_seeds() {
    Guests guests;
    Script script = guests.valid_work();
    perform(guests, script, GuestAction::command);
    guests.pass({});
    require(
        guests.a.cq.ring.refresh_tail() == 10 && guests.a.device.counters.total(&diag::Traffic::error_completions) == 0,
        "the valid work does not succeed");
    std::vector<Script> seeds{script};
    script.push_back(step(GuestAction::pass, 100));
    seeds.push_back(script);
    script.insert(script.begin(), step(GuestAction::lose, 0, 20, 1));
    script.push_back(step(GuestAction::index, 0, 2, 1));
    script.push_back(step(GuestAction::poke, 0, 0x9000, 1));
    seeds.push_back(script);
    return seeds;
}

void run_commands(const Script& script) {
    Guests guests;
    perform(guests, guests.valid_work(), GuestAction::command);
    perform(guests, script, GuestAction::frame);
    guests.finish();
}

std::vector<Script> command_seeds() {
    using namespace abi;
    Guests guests;
    Guest& b = guests.b;
    const auto command = [](const auto& body) { return step(GuestAction::command, 1, Request::of(body)); };
    const auto move_to = [&](u32 qp, QpState state) { return command(ModifyQp{qp, qp_mask::state, {.state = state}}); };
    harness::Pages pages{};
    CreateQp qp = b.driver.describe_qp(b.cq, b.cq, {.depth = 4}, pages);
    qp.directory = b.directory;
    const u32 pd = b.driver.pd;
    const Step pause = step(GuestAction::pass, 1);
    QpAttributes next = harness::attributes_towards(guests.a.device.mac, guests.a.address(0), guests.a.qps[0].number);
    next.state = QpState::rtr;
    const u32 to_rtr = qp_mask::state | qp_mask::address | qp_mask::path_mtu | qp_mask::dest_qpn | qp_mask::rq_psn |
                       qp_mask::max_dest_rd_atomic | qp_mask::min_rnr_timer;
    return {
        {command(QueryPort{1}), command(QueryPkey{1, 0}), command(CreateContext{}), command(DestroyContext{1}),
         command(CreatePd{}), command(DestroyPd{2}), command(UnbindGid{0}),
         command(BindGid{0, 0, 0, b.address(0), BindGid::roce_v2})},
        {command(CreateMr{0, 8192, b.directory, pd, harness::all_access, 0, 2}), command(DestroyMr{1}), pause,
         command(DestroyMr{3})},
        {command(CreateCq{b.directory, 0, 64, 2}), command(DestroyCq{2}),
         command(CreateSrq{b.directory, pd, 2, {4, 1, 0, 0}, 0}), command(ModifySrq{1, srq_mask::limit, {0, 0, 2, 0}}),
         command(QuerySrq{1}), pause, command(DestroySrq{2})},
        {command(qp),
         command(ModifyQp{5,
                          qp_mask::state | qp_mask::pkey_index | qp_mask::port | qp_mask::access,
                          {.state = QpState::init, .port = 1}}),
         command(ModifyQp{5, to_rtr, next}), command(QueryQp{5}), command(DestroyQp{5})},
        {move_to(1, QpState::sqd), pause, move_to(2, QpState::error), move_to(3, QpState::reset),
         command(DestroyQp{1})},
        {step(GuestAction::doorbell, 1, PVRDMA_UAR_CQ_OFFSET, 1 | PVRDMA_UAR_CQ_ARM), pause,
         step(GuestAction::write_register, 1, Register::interrupt_mask, 7), step(GuestAction::unmap, 1, 1),
         step(GuestAction::write_register, 1, Register::control, Control::unquiesce), step(GuestAction::unmap, 1, 0)}};
}

// The guests have their work posted, and hear only what the input says.
void run_packets(const Script& script) {
    Guests guests;
    guests.faults.emplace_back(diag::FaultSpec{.drop = 1});
    perform(guests, guests.valid_work(), GuestAction::command);
    guests.pass({});
    for (const Step& each : script)
        guests.act(each.action != raw(GuestAction::pass) ? GuestAction::frame : GuestAction::pass, each);
    require(guests.a.guards_are_intact() && guests.b.guards_are_intact(), "a packet wrote outside its MR");
    guests.finish();
}

std::vector<Script> packet_seeds() {
    Guests guests;
    perform(guests, guests.valid_work(), GuestAction::command);
    const Script frames = guests.record_frames();
    Script doubled = frames;
    doubled.insert(doubled.begin() + 8, frames.begin(), frames.begin() + 8);
    Script marked{frames[0], step(GuestAction::pass, 100), frames[2]};
    wire::mark_congestion(marked[0].bytes);
    return {frames, doubled, marked};
}

}  // namespace

const Target rings_target{"rings", run_rings, ring_seeds};
const Target commands_target{"commands", run_commands, command_seeds};
const Target packets_target{"packets", run_packets, packet_seeds};

}  // namespace pvroce::fuzz

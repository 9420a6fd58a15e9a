#include "emu/diag/delay_line.hpp"
#include "tests/support/rig.hpp"

namespace pvroce::test {

using diag::FaultSpec;

TEST(FaultSpecs, EveryWordIsRead) {
    const FaultSpec spec =
        FaultSpec::parse(
            "drop=1%,duplicate=0.25,reorder=0.5%,corrupt,ecn=0%,delay=1.5ms,rate=800mbit,seed=0x10,device=a,"
            "qp=17,opcode=read-response,nth=3,after=2s,for=100us")
            .value();
    EXPECT_EQ(std::tuple(spec.drop, spec.duplicate, spec.reorder, spec.corrupt, spec.ecn),
              std::tuple(0.01, 0.25, 0.005, 1, 0));
    EXPECT_DOUBLE_EQ(spec.rate, 0.1);
    EXPECT_EQ(std::tuple(spec.delay, spec.after, spec.lasting), std::tuple(1500us, 2s, 100us));
    EXPECT_EQ(std::tuple(spec.seed, spec.device, spec.qp, spec.kind, spec.nth),
              std::tuple(16U, "a", Qpn{17}, wire::Kind::read_response, 3U));
}

TEST(FaultSpecs, ABadOneIsRefusedWithItsReason) {
    for (const auto& [text, reason] :
         std::map<std::string, std::string>{{"drop=101%", "'drop=101%' is wrong: give drop a chance"},
                                            {"drop=5", "a chance"},
                                            {"drop=-1%", "a chance"},
                                            {"drop=nan", "a chance"},
                                            {"drop=", "a chance"},
                                            {"drop,", "'' is not a word"},
                                            {"drop,drop", "stands twice"},
                                            {"delay=5", "in us, ms or s"},
                                            {"delay=61s", "up to 60s"},
                                            {"rate=1kbit", "from 1mbit"},
                                            {"seed=1", "does nothing"},
                                            {"drop,nth=0", "from 1 on"},
                                            {"drop,qp=0x1000000", "a QP number"},
                                            {"drop,opcode=256", "one of send, write, read"},
                                            {"completion=success", "one of loc_len_err"},
                                            {"fail=post_send", "one of alloc_pd"},
                                            {"port-down=1", "no value"},
                                            {"port-down,nth=2", "cannot work"},
                                            {"drop,opcode=recv", "cannot work"},
                                            {"fail=reg_mr,qp=17", "cannot work"},
                                            {"completion=general_err,opcode=ack", "cannot work"}}) {
        const auto spec = FaultSpec::parse(text);
        ASSERT_FALSE(spec) << text;
        EXPECT_NE(spec.error().message.find(reason), std::string::npos) << spec.error().message;
    }
}

struct FaultRules : Pair {
    // The numbers of the packets that the fault does something to.
    std::vector<u32> victims(const std::string& text, u32 count) {
        diag::FaultRule rule{FaultSpec::parse(text).value()};
        std::vector<u32> all;
        Data frame = forge(client, server, {.opcode = 4});
        for (u32 number = 1; number <= count; ++number) {
            diag::Verdict verdict;
            rule.judge(frame, verdict);
            if (verdict.notes != 0) all.push_back(number);
        }
        return all;
    }
};

TEST_F(FaultRules, ASeedRepeatsAndTheChanceHolds) {
    EXPECT_EQ(victims("drop=1%,seed=7", 2000), victims("drop=1%,seed=7", 2000));
    EXPECT_NE(victims("drop=1%,seed=7", 2000), victims("drop=1%,seed=8", 2000));
    EXPECT_NEAR(victims("drop=1%", 100'000).size(), 1000, 100);
    EXPECT_EQ(victims("drop,nth=5,opcode=4", 10), std::vector<u32>{5});
    EXPECT_EQ(victims("drop,opcode=write", 10), std::vector<u32>{});
}

TEST_F(FaultRules, EveryCorruptionFailsTheIcrc) {
    diag::FaultRule rule{FaultSpec::parse("corrupt").value()};
    for (u32 count = 0; count < 1000; ++count) {
        Data frame = forge(client, server, {.opcode = 4}, pattern(5, 1));
        diag::Verdict verdict;
        rule.judge(frame, verdict);
        wire::Packet packet;
        ASSERT_EQ(wire::parse(frame, packet), Cause::bad_icrc);
    }
}

TEST_F(FaultRules, ARateSpacesFramesAndDropsWhatItsQueueCannotHold) {
    diag::FaultRule rule{FaultSpec::parse("rate=8mbit").value()};
    diag::DelayLine line;
    Data frame = forge(client, server, {.opcode = 4}, Data(1000 - 60));
    frame.resize(1000);
    for (u32 count = 0; count < 100; ++count) {
        diag::Verdict verdict;
        rule.judge(frame, verdict);
        EXPECT_FALSE(line.admit(frame, verdict));
    }
    u32 held = 0;
    for (; line.deadline() != never; line.pop()) EXPECT_NEAR((line.deadline() - Time{}).count(), ++held * 1e6, 100);
    EXPECT_EQ(held, 66U);
}

TEST_F(FaultRules, CoverOnlyTheirRunDeviceAndQp) {
    const diag::FaultRule rule{FaultSpec::parse("drop,device=node1,qp=17").value(), 5};
    EXPECT_TRUE(rule.covers({a.device.name, Qpn{17}, {{9, 5}}}));
    EXPECT_FALSE(rule.covers({a.device.name, Qpn{17}, {{9}}}));
    EXPECT_FALSE(rule.covers({a.device.name, Qpn{18}, {{5}}}));
    EXPECT_FALSE(rule.covers({b.device.name, Qpn{17}, {{5}}}));
    EXPECT_FALSE(rule.covers({}));
}

}  // namespace pvroce::test

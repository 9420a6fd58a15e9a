// Keys that are revoked, and how soon one is given out again.
#include <gtest/gtest.h>

#include <future>

#include "emu/queue/key_table.hpp"

namespace pvroce::test {

using namespace std::chrono_literals;

struct Revocation : testing::Test {
    Revocation() {
        mr.pd = window.pd = &pd;
        mr.mpt = {.valid = true, .access = abi::access::local_write | abi::access::bind_window, .length = page_size};
        EXPECT_TRUE(keys.add(mr));
    }

    QpError bind(const queue::Accessor& accessor, u32 type) {
        window.kind = type == 1 ? queue::RegionKind::window_type1 : queue::RegionKind::window_type2;
        if (!std::exchange(has_window, true)) {
            EXPECT_TRUE(keys.add(window));
        }
        const Key key = window.mpt.key;
        return keys.bind(accessor, {0, page_size, key, Key{raw(key) + 1}, mr.mpt.key, abi::access::remote_write, type});
    }
    QpError use(const queue::Accessor& accessor, Key key) const {
        mem::MrCursor place;
        return keys.check(accessor, {key, 0, 8}, abi::access::remote_write, place);
    }
    // The other core is between its check and the end of its copy.
    void expect_to_wait_for_other_core(Key key, const std::function<QpError()>& revoke) {
        ASSERT_FALSE(use(other_core, key));
        auto revoked = std::async(std::launch::async, revoke);
        while (!use(other_core, key)) std::this_thread::yield();
        EXPECT_EQ(revoked.wait_for(20ms), std::future_status::timeout);
        other_copier.run();
        EXPECT_FALSE(revoked.get());
    }

    queue::Pd pd{1};
    queue::KeyTable keys;
    queue::Region mr;
    queue::Region window;
    bool has_window = false;
    mem::Copier copier;
    mem::Copier other_copier;
    const queue::Accessor this_core{&pd, Qpn{17}, copier};
    const queue::Accessor other_core{&pd, Qpn{18}, other_copier};
};

TEST_F(Revocation, AnInvalidationWaitsForACopyOnAnotherCore) {
    mr.kind = queue::RegionKind::fast;
    mr.mpt.access |= abi::access::remote_write;
    const Key key = mr.mpt.key;
    expect_to_wait_for_other_core(key, [&] { return keys.invalidate(this_core, key); });
}

TEST_F(Revocation, SoDoesBindingAWindowAgain) {
    ASSERT_FALSE(bind(this_core, 1));
    expect_to_wait_for_other_core(window.mpt.key, [&] { return bind(this_core, 1); });
}

TEST_F(Revocation, ACoreDoesNotWaitForItself) {
    ASSERT_FALSE(bind(this_core, 2));
    ASSERT_FALSE(use(this_core, window.mpt.key));
    EXPECT_FALSE(keys.invalidate(this_core, window.mpt.key));
    EXPECT_EQ(use(this_core, window.mpt.key).cause, Cause::bad_key);
}

TEST_F(Revocation, OnlyTheQpThatBoundAType2WindowCanInvalidateIt) {
    ASSERT_FALSE(bind(this_core, 2));
    EXPECT_EQ(keys.invalidate(other_core, window.mpt.key).cause, Cause::wrong_pd);
    EXPECT_FALSE(use(this_core, window.mpt.key));
}

TEST_F(Revocation, AKeyIsNotGivenOutAgainFor8192Registrations) {
    std::set<Key> seen;
    for (int round = 0; round < 8192; ++round) {
        ASSERT_TRUE(seen.insert(mr.mpt.key).second) << "round " << round;
        keys.withdraw(mr);
        ASSERT_TRUE(keys.add(mr));
    }
}

}  // namespace pvroce::test

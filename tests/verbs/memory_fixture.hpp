// A loopback connection, and ways to look at the memory behind its MRs.
#pragma once

#include <sys/stat.h>

#include <fstream>

#include "tests/verbs/fixture.hpp"

namespace verbs {

struct Memory : Loopback {
    static std::string mapping_of(const void* pointer) {
        std::ifstream maps{"/proc/thread-self/maps"};
        for (std::string line; std::getline(maps, line);) {
            if (address_of(pointer) < std::stoull(line.substr(line.find('-') + 1), nullptr, 16)) return line;
        }
        return {};
    }

    static bool is_shared(const void* pointer) {
        const std::string line = mapping_of(pointer);
        return line.at(line.find(' ') + 4) == 's';
    }

    void expect_writable(uint8_t* start, size_t length, const ibv_mr& mr, uint32_t seed) const {
        EXPECT_EQ(write_to(address_of(start), mr.rkey, pattern(length, seed)), IBV_WC_SUCCESS);
        EXPECT_EQ(bytes(start, length), pattern(length, seed));
    }

    static void expect_ordinary(const Pages& pages, const Data& contents) {
        EXPECT_EQ(bytes(pages.data, pages.size), contents);
        EXPECT_FALSE(is_shared(pages.data));
        EXPECT_TRUE(succeeded(in_child([&] { return std::memset(pages.data, 0, pages.size) != nullptr; })));
        EXPECT_EQ(bytes(pages.data, pages.size), contents);
        madvise(pages.data, pages.size, MADV_DONTNEED);
        EXPECT_EQ(bytes(pages.data, pages.size), Data(pages.size));
    }

    // The kernel counts a thread for a moment after it has been joined, and that decides what is mapped.
    static void await_single_thread() {
        for (struct stat tasks{}; stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink > 3;) sched_yield();
    }

    void TearDown() override { await_single_thread(); }

    const bool maps = std::string{std::getenv("PVROCE_MEMORY")} == "map";
};

}  // namespace verbs

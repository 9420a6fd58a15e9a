#include "daemon/line_writer.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <thread>

#include "emu/base/fail.hpp"
#include "emu/base/fd.hpp"
#include "emu/base/text.hpp"

namespace pvroce::test {

TEST(LineWriter, EveryLineIsEitherWrittenInOrderOrCountedWhereItWasLost) {
    constexpr int count = 100'000;
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    const std::unique_ptr<FILE, int (*)(FILE*)> reader{fdopen(ends[0], "r"), fclose};
    const Fd written{ends[1]};
    daemon::LineWriter writer{written.get(), 10'000};
    for (int number = 0; number < count; ++number) writer.write(fmt::format("the line with number {}\n", number));
    EXPECT_FALSE(writer.flush(std::chrono::milliseconds{1}));
    EXPECT_EQ(fcntl(written.get(), F_GETFL) & O_NONBLOCK, 0);

    const auto read_line = [&reader] {
        std::array<char, 200> line{};
        return std::string{fgets(line.data(), line.size(), reader.get())};
    };
    int next = 0;
    int lost = 0;
    while (next < count) {
        const std::string line = read_line();
        if (line.starts_with("pvroced: ")) {
            const int gap = std::stoi(line.substr(line.find(' ')));
            ASSERT_PRED_FORMAT2(testing::IsSubstring, "of the log were lost here", line);
            next += gap;
            lost += gap;
        } else {
            ASSERT_EQ(line, fmt::format("the line with number {}\n", next++));
        }
    }
    EXPECT_EQ(next, count);
    EXPECT_GT(lost, 0);
    writer.write("and on it goes\n");
    EXPECT_EQ(read_line(), "and on it goes\n");
}

}  // namespace pvroce::test

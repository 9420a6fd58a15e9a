#include "emu/base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include "emu/base/text.hpp"

namespace pvroce::log {
namespace {

spdlog::logger& logger() {
    static spdlog::logger instance = [] {
        spdlog::logger made{"pvroced", std::make_shared<spdlog::sinks::stderr_sink_mt>()};
        made.set_pattern("%H:%M:%S.%e %l: %v");
        return made;
    }();
    return instance;
}

spdlog::level::level_enum translate(Level level) {
    constexpr std::array levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn, spdlog::level::err};
    return levels.at(static_cast<std::size_t>(level));
}

}  // namespace

void set_level(Level level) { logger().set_level(translate(level)); }

bool enabled(Level level) { return logger().should_log(translate(level)); }

void write(Level level, std::string_view line) { logger().log(translate(level), printable(line)); }

}  // namespace pvroce::log

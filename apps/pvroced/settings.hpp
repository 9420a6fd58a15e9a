// The daemon's options as a user gives them, in flags or in a file.
#pragma once

#include <map>

#include "daemon/daemon.hpp"
#include "emu/base/log.hpp"

namespace pvroce::apps {

inline const std::map<std::string, pmd::Idle> idle_modes{
    {"auto", pmd::Idle::automatic}, {"poll", pmd::Idle::poll}, {"sleep", pmd::Idle::sleep}};
inline const std::map<std::string, bool> paths{{"direct", true}, {"wire", false}};
inline const std::map<std::string, bool> switches{{"on", true}, {"off", false}};
inline const std::map<std::string, log::Level> log_levels{{"debug", log::Level::debug},
                                                          {"info", log::Level::info},
                                                          {"warning", log::Level::warning},
                                                          {"error", log::Level::error}};

struct Settings {
    daemon::DaemonOptions daemon;
    log::Level log_level = log::Level::info;
};

// An error starts with the file and the line.
Result<Settings> read_config(const std::string& path);

}  // namespace pvroce::apps

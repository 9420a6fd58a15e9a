// The whole terminal, for as long as it lives.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "emu/base/error.hpp"
#include "emu/base/types.hpp"

struct screen;

namespace pvroce::apps {

class Screen {
public:
    static Result<Screen> open();

    // Shows as much as fits for that long, through any change of size. Returns false when the user leaves.
    static bool show(const std::vector<std::string>& lines, Duration time);

private:
    using Terminal = std::unique_ptr<screen, void (*)(screen*)>;

    explicit Screen(Terminal terminal) : terminal_{std::move(terminal)} {}

    Terminal terminal_;
};

}  // namespace pvroce::apps

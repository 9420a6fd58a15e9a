#include <gtest/gtest.h>

#include "emu/base/log.hpp"

int main(int count, char** arguments) {
    testing::InitGoogleTest(&count, arguments);
    pvroce::log::set_level(pvroce::log::Level::error);
    return RUN_ALL_TESTS();
}

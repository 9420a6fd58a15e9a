// `--memory=map` must never change what a correct program computes.
#include "tests/host/fixture.hpp"

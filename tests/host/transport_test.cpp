// What the transport promises to programs, with real cores and real copies.
#include "tests/host/fixture.hpp"

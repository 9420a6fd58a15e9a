// When the library reads a buffer, and which calls may be made inside which.
#include "tests/host/fixture.hpp"

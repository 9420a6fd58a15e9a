// Transfers survive what POSIX lets a program do to its threads, children and descriptors.
#include "tests/host/fixture.hpp"

"""Whether to run every iteration and every cell of a matrix."""

import os

FULL = os.environ.get("PVROCE_TEST_MODE") == "full"

// Preloaded to tell a program that the kernel's pages have 64 KiB, as on many Arm and POWER machines.
int getpagesize(void) { return 65536; }

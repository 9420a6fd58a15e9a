extern "C" int plugin_version() { return 1; }

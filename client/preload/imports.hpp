// Redirects calls after the loader has bound them. It serves the few cases where exporting a function would miss its
// callers, or would affect programs that have no need of it.
#pragma once

namespace pvroce::client {

// One function that a loaded object calls through its global offset table.
struct Import {
    // The object's handle and file. The main program's file is empty.
    void* handle;
    const char* file;
    const char* name;
    // Null until its first call, if it is bound lazily.
    void* target;
};

// `choose` gives each import's new target, or null to leave it.
void redirect_imports(void* (*choose)(const Import&));

// Changes whenever an object has been loaded.
unsigned long long count_of_loads();

}  // namespace pvroce::client

// verbs.h makes some calls inline, through an object's function pointers. Under a sanitizer or valgrind, these put
// wrappers there that keep the tool informed. Other programs' posts and polls pay nothing for them.
#pragma once

#include "client/verbs/queues.hpp"

namespace pvroce::client {

void wrap_for_sanitizers(Context& context);
void wrap_for_sanitizers(Cq& cq);
void wrap_for_sanitizers(Qp& qp);

}  // namespace pvroce::client

// What a back end keeps for one of a context's objects. It is freed with that object.
#pragma once

#include <memory>

namespace pvroce::rm {

struct BackendData {
    virtual ~BackendData() = default;
};

// Only the back end that set `priv` may call this.
template <class Kind, class Object>
Kind& priv_of(const Object& object) {
    return static_cast<Kind&>(*object.priv);
}

}  // namespace pvroce::rm

// What a back end keeps for one of a client's objects. It is freed with that object.
#pragma once

#include <memory>

namespace pvroce::rm {

struct BackendData {
    virtual ~BackendData() = default;
};

// The caller knows which back end the object is on.
template <class Kind, class Object>
Kind& priv_of(const Object& object) {
    return static_cast<Kind&>(*object.priv);
}

}  // namespace pvroce::rm

// What a back end keeps for one of a client's objects. It is freed with that object.
#pragma once

#include <memory>

namespace pvroce::rm {

struct Counterpart {
    virtual ~Counterpart() = default;
};

// The caller knows which back end the object is on.
template <class Kind, class Object>
Kind& counterpart_of(const Object& object) {
    return static_cast<Kind&>(*object.counterpart);
}

}  // namespace pvroce::rm

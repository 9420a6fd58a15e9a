// The half of the switch that carries all but RoCE between companion interfaces, on the control thread.
#pragma once

#include <map>
#include <vector>

#include "emu/rm/device.hpp"

namespace pvroce::pmd {

class Bridge {
public:
    // A device's companion interface.
    class Port {
    public:
        Port(Bridge& bridge, rm::Device& device);
        Port(const Port&) = delete;
        Port& operator=(const Port&) = delete;
        virtual ~Port();

        // Returns false if the frame had to be dropped.
        virtual bool send(ConstBytes frame) = 0;

    protected:
        void received(ConstBytes frame) { bridge_.forward(*this, frame); }
        [[nodiscard]] rm::Device& device() const { return device_; }

    private:
        friend Bridge;
        Bridge& bridge_;
        rm::Device& device_;
    };

private:
    void forward(Port& from, ConstBytes frame);
    [[nodiscard]] Port* owner_of(const Mac& mac) const;

    std::vector<Port*> ports_;
    // MACs behind a companion, other than its own.
    std::map<Mac, Port*> learnt_;
};

}  // namespace pvroce::pmd

// Who else may be using this process's pages. Where /proc cannot be read, it assumes the worst.
#pragma once

namespace pvroce::client {

class ProcessStatus {
public:
    static ProcessStatus read();

    [[nodiscard]] bool is_single_threaded() const { return is_single_threaded_; }
    // Such as io_uring's registered buffers, and a real card's MRs. The kernel does not say where they are.
    [[nodiscard]] bool may_have_pins() const;

private:
    bool is_single_threaded_ = false;
    bool has_counted_pins_ = true;
    bool may_lock_any_ = false;
    // The size of the descriptor table.
    int descriptors_ = 0;
};

}  // namespace pvroce::client

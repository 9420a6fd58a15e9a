// What one context may have.
#pragma once

#include <utility>

#include "emu/abi/limits.hpp"
#include "emu/base/fail.hpp"

namespace pvroce::rm {

// The counts are table sizes, as in abi::limits.
struct Quota {
    u32 qps = abi::limits::qps;
    u32 cqs = abi::limits::cqs;
    u32 srqs = abi::limits::srqs;
    u32 mrs = abi::limits::mrs;
    u64 memory = abi::limits::client_memory;
};

// Keeps count of the daemon memory that a context has taken, against its quota.
class Budget {
public:
    // Gives its bytes back when it is destroyed.
    class Charge {
    public:
        Charge() = default;
        Charge(Charge&& other) noexcept : budget_{std::exchange(other.budget_, nullptr)}, bytes_{other.bytes_} {}
        Charge& operator=(Charge other) noexcept {
            std::swap(budget_, other.budget_);
            std::swap(bytes_, other.bytes_);
            return *this;
        }
        ~Charge() {
            if (budget_ != nullptr) budget_->used_ -= bytes_;
        }

    private:
        friend Budget;
        Budget* budget_ = nullptr;
        u64 bytes_ = 0;
    };

    explicit Budget(u64 limit) : limit_{limit} {}

    Result<Charge> charge(u64 bytes) {
        if (bytes > limit_ - used_) {
            return fail(Cause::limit_reached, "this client's {} MiB of daemon memory are used up", limit_ >> 20);
        }
        used_ += bytes;
        Charge charge;
        charge.budget_ = this;
        charge.bytes_ = bytes;
        return charge;
    }

private:
    u64 limit_;
    u64 used_ = 0;
};

}  // namespace pvroce::rm

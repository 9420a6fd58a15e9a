// A value that one writer replaces while readers use it without a lock.
#pragma once

#include <atomic>
#include <memory>

namespace pvroce {

template <class T>
class Published {
public:
    Published() = default;
    Published(const Published&) = delete;
    Published& operator=(const Published&) = delete;
    ~Published() { delete current_.load(); }

    [[nodiscard]] const T& get() const { return *current_.load(std::memory_order_acquire); }

    // Gives the old value. Readers may still be using it, so the caller keeps it until an RCU grace period has passed.
    [[nodiscard]] std::unique_ptr<const T> replace(T value) {
        return std::unique_ptr<const T>{current_.exchange(new T{std::move(value)})};
    }

private:
    std::atomic<const T*> current_{new T{}};
};

}  // namespace pvroce

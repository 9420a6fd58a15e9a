// A queue of objects that carry their own links, so that nothing is allocated and any member can leave at once.
#pragma once

namespace pvroce {

template <class T>
struct QueueLink {
    T* previous = nullptr;
    T* next = nullptr;
    bool linked = false;
};

template <class T, QueueLink<T> T::* Link>
class IntrusiveQueue {
public:
    [[nodiscard]] bool empty() const { return first_ == nullptr; }
    [[nodiscard]] const T* last() const { return last_; }

    // Does nothing to a member.
    void push(T& object) {
        if ((object.*Link).linked) return;
        object.*Link = {last_, nullptr, true};
        (last_ != nullptr ? (last_->*Link).next : first_) = &object;
        last_ = &object;
    }

    // Does nothing to a non-member.
    void remove(T& object) {
        QueueLink<T>& link = object.*Link;
        if (!link.linked) return;
        (link.previous != nullptr ? (link.previous->*Link).next : first_) = link.next;
        (link.next != nullptr ? (link.next->*Link).previous : last_) = link.previous;
        link.linked = false;
    }

    T& pop() {
        T& object = *first_;
        remove(object);
        return object;
    }

private:
    T* first_ = nullptr;
    T* last_ = nullptr;
};

}  // namespace pvroce

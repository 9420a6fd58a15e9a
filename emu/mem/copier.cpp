#include "emu/mem/copier.hpp"

#include <mutex>

namespace pvroce::mem {

void Copier::defer(MrCursor place, Bytes packet, Direction direction) {
    const ProcessMemory* const process = place.layout->process();
    if (process_ != nullptr && (process_ != process || direction_ != direction || local_count_ == capacity)) flush();
    process_ = process;
    direction_ = direction;
    size_ += packet.size();
    deferred_ += packet.size();
    local_[local_count_++] = {packet.data(), packet.size()};
    iovec& previous = remote_[remote_count_ - 1];
    if (remote_count_ > 1 && reinterpret_cast<u64>(previous.iov_base) + previous.iov_len == place.position) {
        previous.iov_len += packet.size();
    } else {
        remote_[remote_count_++] = remote_range(place.position, packet.size());
    }
}

void Copier::flush() {
    // Nothing lands after a failure, or a polled last byte could announce a message with a hole in it.
    if (!failed_) {
        const u64 copied =
            process_->transfer(direction_, {local_.data(), local_count_}, {remote_.data(), remote_count_});
        failed_ = copied != size_;
        copied_before_failure_ = deferred_ - size_ + copied;
    }
    process_ = nullptr;
    size_ = 0;
    local_count_ = remote_count_ = 1;
}

bool Copier::write_tail_last(MrCursor to, ConstBytes from) {
    if (from.empty()) return true;
    if (const Extent piece = to.layout->locate(to.position, from.size());
        piece.data != nullptr && piece.length == from.size() && idle()) {
        copy_tail_last(piece.data, from);
        return true;
    }
    u64 done = from.size() - tail_size(to.position, from.size());
    if (!write(to, from.first(done))) return false;
    // The kernel copies each word by itself too, because each has an iovec of its own.
    for (u64 size = 0; done != from.size(); done += size) {
        size = word_size(to.position + done, from.size() - done);
        if (!each_piece(to + done, const_cast<u8*>(&from[done]), size, Direction::to_client, store_word)) return false;
    }
    return true;
}

bool Copier::copy_word(MrCursor place, u64& word, Direction direction) {
    std::array<iovec, 2> local{iovec{}, iovec{&word, sizeof word}};
    std::array<iovec, 2> remote{iovec{}, remote_range(place.position, sizeof word)};
    return place.layout->process()->transfer(direction, local, remote) == sizeof word;
}

std::optional<u64> Copier::atomic(MrCursor place, const AtomicOperation& operation, AtomicLocks& locks) {
    if (process_ != nullptr) flush();
    const Extent piece = place.layout->locate(place.position, sizeof(u64));
    if (failed_ || piece.length != sizeof(u64)) return std::nullopt;
    // A word that is mapped for this MR may be copied for another. A guest's memory never is.
    std::unique_lock lock{locks.of(place.position), std::defer_lock};
    if (place.layout->process() != nullptr) lock.lock();
    u64 original = operation.compare;
    if (piece.data != nullptr) {
        const std::atomic_ref word{*reinterpret_cast<u64*>(piece.data)};
        if (!operation.is_swap) return word.fetch_add(operation.operand);
        word.compare_exchange_strong(original, operation.operand);
        return original;
    }
    if (!copy_word(place, original, Direction::from_client)) return std::nullopt;
    if (operation.is_swap && original != operation.compare) return original;
    u64 updated = operation.is_swap ? operation.operand : original + operation.operand;
    if (!copy_word(place, updated, Direction::to_client)) return std::nullopt;
    return original;
}

}  // namespace pvroce::mem

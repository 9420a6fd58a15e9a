#include "emu/mem/copier.hpp"

#include <mutex>

namespace pvroce::mem {

void Copier::defer(Place place, Bytes packet, Direction direction) {
    const ProcessMemory* const process = place.layout->process();
    if (process_ != nullptr && (process_ != process || direction_ != direction || local_count_ == capacity)) flush();
    process_ = process;
    direction_ = direction;
    size_ += packet.size();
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
    failed_ = failed_ ||
              !process_->transfer(direction_, {local_.data(), local_count_}, {remote_.data(), remote_count_}, size_);
    process_ = nullptr;
    size_ = 0;
    local_count_ = remote_count_ = 1;
}

std::optional<u64> Copier::atomic(Place place, const AtomicOperation& operation) {
    if (process_ != nullptr) flush();
    const Piece piece = place.layout->locate(place.position, sizeof(u64));
    if (failed_ || piece.length != sizeof(u64)) return std::nullopt;
    u64 original = operation.compare;
    if (piece.data != nullptr) {
        const std::atomic_ref word{*reinterpret_cast<u64*>(piece.data)};
        if (!operation.is_swap) return word.fetch_add(operation.operand);
        word.compare_exchange_strong(original, operation.operand);
        return original;
    }

    const std::lock_guard lock{place.layout->process()->atomic_lock()};
    if (!read(place, writable_bytes_of(original), copy_short) || !finish()) return std::nullopt;
    if (operation.is_swap && original != operation.compare) return original;
    const u64 updated = operation.is_swap ? operation.operand : original + operation.operand;
    if (!write(place, bytes_of(updated)) || !finish()) return std::nullopt;
    return original;
}

}  // namespace pvroce::mem

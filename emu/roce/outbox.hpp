// Empty packet buffers that the transport fills in one turn.
#pragma once

#include "emu/diag/counters.hpp"
#include "emu/roce/tunables.hpp"
#include "emu/wire/builder.hpp"

namespace pvroce::roce {

class QueuePair;

class Outbox {
public:
    // A burst of data, and an ACK for each packet of a received burst.
    static constexpr u32 capacity = 3 * tunables::burst;

    struct Frame {
        wire::Draft draft;
        QueuePair* sender;
    };
    static constexpr auto covered = [](const Frame& frame) { return frame.draft.covered(); };

    // Each buffer has room for wire::buffer_size bytes. They are used in order.
    void reset(std::span<u8* const> buffers) {
        buffers_ = buffers;
        size_ = sealed_ = sealed_bytes_ = 0;
    }

    [[nodiscard]] u32 size() const { return size_; }
    [[nodiscard]] u32 sealed_bytes() const { return sealed_bytes_; }
    [[nodiscard]] u32 room() const { return static_cast<u32>(buffers_.size()) - size_; }
    [[nodiscard]] std::span<const Frame> frames() const { return {frames_.data(), size_}; }

    wire::Draft& add(QueuePair& sender, const wire::Envelope& envelope, const wire::Headers& headers,
                     u32 payload_size) {
        u8* const buffer = buffers_[size_];
        Frame& frame = frames_[size_++];
        frame.sender = &sender;
        envelope.begin(frame.draft, buffer, headers, payload_size);
        return frame.draft;
    }

    // Takes back the frames from `size` on.
    void truncate(u32 size) {
        size_ = size;
        sealed_ = std::min(sealed_, size);
    }

    // Adds the ICRCs, once every payload is in place.
    void seal() {
        u32 bytes = 0;
        while (sealed_ != size_) {
            const auto rest = frames().subspan(sealed_);
            const wire::IcrcBatch batch{rest, covered};
            if (batch.size() == 0) {
                bytes += rest[0].draft.size;
                rest[0].draft.seal();
            }
            for (u32 index = 0; index < batch.size(); ++index) {
                bytes += rest[index].draft.size;
                rest[index].draft.seal_with(batch[index].value);
            }
            sealed_ += std::max(batch.size(), 1U);
        }
        if (diag::counting) sealed_bytes_ += bytes;
    }

private:
    std::span<u8* const> buffers_;
    u32 size_ = 0;
    u32 sealed_ = 0;
    u32 sealed_bytes_ = 0;
    std::array<Frame, capacity> frames_{};
};

}  // namespace pvroce::roce

// Empty packet buffers that the transport fills in one turn.
#pragma once

#include "emu/diag/counters.hpp"
#include "emu/roce/tunables.hpp"
#include "emu/wire/builder.hpp"

namespace pvroce::roce {

class QueuePair;

class TxBatch {
public:
    // A burst of data, and an ACK for each packet of a received burst.
    static constexpr u32 capacity = 3 * tunables::burst;

    struct Frame {
        wire::TxDescriptor descriptor;
        QueuePair* sender;
    };
    static constexpr auto covered = [](const Frame& frame) { return frame.descriptor.covered(); };

    // Each buffer has room for wire::buffer_size bytes. They are used in order.
    void reset(std::span<u8* const> buffers) {
        buffers_ = buffers;
        size_ = sealed_ = sealed_bytes_ = 0;
    }

    [[nodiscard]] u32 size() const { return size_; }
    [[nodiscard]] u32 sealed_bytes() const { return sealed_bytes_; }
    [[nodiscard]] u32 room() const { return static_cast<u32>(buffers_.size()) - size_; }
    [[nodiscard]] std::span<const Frame> frames() const { return {frames_.data(), size_}; }

    wire::TxDescriptor& add(QueuePair& sender, const wire::HeaderTemplate& header_template,
                            const wire::Headers& headers, u32 payload_size) {
        u8* const buffer = buffers_[size_];
        Frame& frame = frames_[size_++];
        frame.sender = &sender;
        header_template.begin(frame.descriptor, buffer, headers, payload_size);
        return frame.descriptor;
    }

    // Takes back the frames from `size` on.
    void truncate(u32 size) {
        size_ = size;
        sealed_ = std::min(sealed_, size);
    }

    // Adds the ICRCs, once every payload is in place.
    void append_icrc() {
        u32 bytes = 0;
        while (sealed_ != size_) {
            const auto rest = frames().subspan(sealed_);
            const wire::IcrcBatch icrcs{rest, covered};
            if (icrcs.size() == 0) {
                bytes += rest[0].descriptor.size;
                rest[0].descriptor.append_icrc();
            }
            for (u32 index = 0; index < icrcs.size(); ++index) {
                bytes += rest[index].descriptor.size;
                rest[index].descriptor.store_icrc(icrcs[index].value);
            }
            sealed_ += std::max(icrcs.size(), 1U);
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

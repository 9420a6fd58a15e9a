// The table of a QP's in-flight WQEs: those that have been given PSNs, and have not completed.
#pragma once

#include <memory>
#include <vector>

#include "emu/queue/work_queue.hpp"
#include "emu/roce/requester/receive_buffer.hpp"

namespace pvroce::roce::requester {

struct InFlightWqe {
    u64 wr_id;
    Psn first;
    // The PSNs that it takes. A READ takes one for each response, and a request that sends nothing takes none.
    u32 packets;
    u32 length;
    u8 wqe_opcode;
    bool signaled;
    // A longer READ is asked for in pieces of this many packets.
    u8 read_piece;

    [[nodiscard]] Psn end() const { return first + packets; }
    [[nodiscard]] const queue::Opcode& opcode() const { return queue::opcode_of(wqe_opcode); }
    [[nodiscard]] bool is_long_read() const { return opcode().awaits_response && packets > read_piece; }
};

struct InFlightTable {
    // A checked, private copy of the WQE at an index of the send queue.
    struct Copy {
        std::optional<u32> index;
        queue::SendRequest request;
    };

    InFlightWqe& operator[](u32 index) { return entries[(index - base) % entries.size()]; }

    // The queue index that entries[0] stands for, so that a QP with few WQEs keeps to the first cache lines.
    u32 base = 0;
    // The WQE that is being sent, and the one whose responses are arriving.
    Copy sending;
    Copy reading;
    ReceiveBuffer::Use buffer;
    std::array<InFlightWqe, tunables::requests_in_flight> entries;
};

// A QP has a table only while it has WQEs in flight, so that an idle one stays small.
class InFlightPool {
public:
    std::unique_ptr<InFlightTable> take(u32 first_index) {
        if (spare_.empty()) spare_.push_back(std::make_unique_for_overwrite<InFlightTable>());
        std::unique_ptr<InFlightTable> table = std::move(spare_.back());
        spare_.pop_back();
        table->base = first_index;
        table->reading.index.reset();
        return table;
    }

    // The limit keeps a burst of busy QPs from holding its memory for ever.
    void give_back(std::unique_ptr<InFlightTable> table) {
        constexpr std::size_t most_spare = 256;
        table->buffer.end();
        if (spare_.size() < most_spare) spare_.push_back(std::move(table));
    }

private:
    std::vector<std::unique_ptr<InFlightTable>> spare_;
};

}  // namespace pvroce::roce::requester

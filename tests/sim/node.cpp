#include "tests/sim/node.hpp"

namespace pvroce::sim {

using test::ProgramMemory;

Data gather(const Sges& sges, u64 offset, u64 size) {
    Data data;
    for (const abi::Sge& sge : sges) {
        const u64 skipped = std::min<u64>(offset, sge.length);
        const Bytes piece = bytes_at(sge).subspan(skipped, std::min(sge.length - skipped, size - data.size()));
        data.insert(data.end(), piece.begin(), piece.end());
        offset -= skipped;
    }
    require(data.size() == size, "a message is longer than its receive");
    return data;
}

Node::Node(test::SteppedCores& cores, ProgramMemory& memory, u8 number, Random& random, const Mode& chosen, u64 luck)
    : mode{chosen},
      program{cores, memory, number, chosen.path >= Path::library},
      library{cores, program, luck},
      random_{random},
      heap_{memory.heap.data(), ProgramMemory::heap_bytes - 1},
      edge_mr_{program.register_mr({memory.edge.data(), memory.edge.size()}, test::Reach::copied)} {
    // Often only one kind, so that long runs of packets take the same path.
    for (u64 count = random() % 2 == 0 ? 1 : 3; count != 0; --count)
        mrs_.push_back(program.register_mr(heap_, static_cast<test::Reach>(random() % 4)));
}

Bytes Node::allocate(u64 size) {
    const u64 start = model_.size();
    // The gap shows a copy that strays.
    const u64 first = divide_up(start + 1, sizeof(u64)) * sizeof(u64) + (random_() % 2 == 0 ? 0 : random_() % 8);
    model_.resize(divide_up(first + size + 1, sizeof(u64)) * sizeof(u64));
    require(model_.size() <= heap_.size(), "the simulator's heap is used up");
    for (u64 at = start, word = random_(); at < model_.size(); at += sizeof word)
        store(&model_[at], word = word * 6364136223846793005 + 1442695040888963407);
    std::memcpy(&heap_[start], &model_[start], model_.size() - start);
    return heap_.subspan(first, size);
}

Sges Node::allocate_sges(u32 size) {
    Sges sges;
    for (u64 left = random_() % 2 == 0 ? 1 : 1 + random_() % test::Program::max_sges; left != 0; --left) {
        const u32 length = left == 1 ? size : random_() % (size + 1);
        const Bytes bytes = allocate(length);
        sges.push_back(test::sge_of(bytes, any_mr().key));
        size -= length;
    }
    return sges;
}

abi::Sge Node::broken_sge(u32 size, bool is_written) {
    const u64 good = random_() % 2 == 0 ? 0 : random_() % size;
    return test::sge_of({program.memory.hole(is_written ? 1 : 0) - good, size}, edge_mr_.key);
}

// Calls `visit` with each piece in the heap, its model, and where it starts in the range.
template <class Visit>
void Node::each_piece(const Sges& sges, u64 offset, u64 size, Visit visit) {
    u64 done = 0;
    for (const abi::Sge& sge : sges) {
        const u64 skipped = std::min<u64>(offset, sge.length);
        const Bytes piece = bytes_at(sge).subspan(skipped, std::min(sge.length - skipped, size - done));
        if (sge.lkey != raw(edge_mr_.key)) visit(piece, &model_[piece.data() - heap_.data()], done);
        offset -= skipped;
        done += piece.size();
    }
}

void Node::expect(const Sges& sges, u64 offset, ConstBytes data) {
    each_piece(sges, offset, data.size(), [data](Bytes piece, u8* model, u64 at) {
        require(std::ranges::equal(piece, data.subspan(at, piece.size())), "a wrong byte");
        std::ranges::copy(piece, model);
    });
}

void Node::expect_some(const Sges& sges, ConstBytes data) {
    each_piece(sges, 0, data.size(), [data, this](Bytes piece, u8* model, u64 at) {
        unspecified_.push_back(piece);
        for (u64 index = 0; index < piece.size(); ++index)
            require(piece[index] == model[index] || piece[index] == data[at + index], "a wrong byte");
        std::ranges::copy(piece, model);
    });
}

void Node::expect_anything(const Sges& sges) {
    each_piece(sges, 0, ~u64{0}, [this](Bytes piece, u8* model, u64 /*at*/) {
        unspecified_.push_back(piece);
        std::ranges::copy(piece, model);
    });
}

void Node::check_all(Record& record) {
    require(std::ranges::equal(model_, heap_.first(model_.size())), "a wrong byte where no request should write");
    for (u64 at = 0; at < model_.size(); at += sizeof(u64)) record.history.mix(load<u64>(&model_[at]));
    if (!mode.is_comparable) return;
    for (const Bytes piece : unspecified_) std::fill_n(&model_[piece.data() - heap_.data()], piece.size(), 0);
    for (u64 at = 0; at < model_.size(); at += sizeof(u64)) record.outcome.mix(load<u64>(&model_[at]));
}

}  // namespace pvroce::sim

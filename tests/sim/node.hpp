// One of the simulator's two programs, and a model of what its memory should hold.
#pragma once

#include "tests/sim/library.hpp"

namespace pvroce::sim {

using Random = std::mt19937_64;
using Data = std::vector<u8>;
using Sges = std::vector<abi::Sge>;

inline void require(bool condition, const char* problem) {
    if (!condition) throw std::runtime_error{problem};
}

inline Bytes bytes_at(const abi::Sge& sge) { return {std::bit_cast<u8*>(sge.addr), sge.length}; }
Data gather(const Sges& sges, u64 offset, u64 size);

struct Digest {
    void mix(u64 word) { value = (std::rotl(value, 23) ^ word) * 0x9e3779b97f4a7c15; }
    bool operator==(const Digest&) const = default;

    u64 value = 0;
};

// What a run of one seed did, to be compared between runs and added up over seeds.
struct Record {
    // Of all that happened and when, and of only what the verbs promise: memory, completions and events.
    Digest history;
    Digest outcome;
    std::map<std::string_view, u64> counts;
};

// Who may move the bytes: frames alone, the poll core too, or the programs' libraries too. With `changing`, that and
// the faults come and go at random.
enum class Path : u8 { wire, direct, library, changing };

struct Mode {
    Path path = Path::wire;
    bool uses_fast_paths = true;
    // The work is then such that its results cannot depend on timing, so they have to be the same on every path.
    bool is_comparable = false;
};

class Node {
public:
    Node(test::SteppedCores& cores, test::ProgramMemory& memory, u8 number, Random& random, const Mode& chosen,
         u64 luck);

    // Fresh random bytes, at any alignment, which no request has used.
    Bytes allocate(u64 size);
    [[nodiscard]] bool is_half_full() const { return model_.size() > test::ProgramMemory::heap_bytes / 2; }
    // An MR that covers the whole heap.
    [[nodiscard]] test::Mr any_mr() { return mrs_[random_() % mrs_.size()]; }
    // One SGE or several, of fresh bytes.
    Sges allocate_sges(u32 size);
    // A range that runs into memory that cannot be copied. It is not empty. One that is to be read holds zeros.
    abi::Sge broken_sge(u32 size, bool is_written);

    // Each of these brings the model up to date. The first throws unless the SGEs hold `data` from `offset` on, and
    // the second unless each byte is either as it was or as in `data`.
    void expect(const Sges& sges, u64 offset, ConstBytes data);
    void expect_some(const Sges& sges, ConstBytes data);
    void expect_anything(const Sges& sges);
    // Throws unless every byte is as the model has it. The outcome leaves out the bytes that the rules leave open.
    void check_all(Record& record);

    const Mode mode;
    test::Program program;
    Library library;
    // For RC, and for UC and UD, whose duplicates would take the receives of the others.
    std::array<std::optional<harness::DriverSrq>, 2> srqs;
    // In a comparable run no SRQ is shared, because timing decides which message gets which of its receives.
    std::deque<harness::DriverSrq> own_srqs;
    // By wr_id. One that has completed successfully is empty.
    std::vector<std::optional<Sges>> receives;

private:
    template <class Visit>
    void each_piece(const Sges& sges, u64 offset, u64 size, Visit visit);

    Random& random_;
    Bytes heap_;
    std::vector<test::Mr> mrs_;
    test::Mr edge_mr_;
    // Of the part of the heap that has been given out.
    Data model_;
    std::vector<Bytes> unspecified_;
};

}  // namespace pvroce::sim

// Chooses the requests of one direction of a connection.
#pragma once

#include "tests/sim/stream.hpp"

namespace pvroce::sim {

class Script {
public:
    // `back` is the other direction, on which the receiver binds, registers and invalidates.
    Script(Stream& stream, Stream& back, Random& random, Record& record, bool has_error);

    // Posts a request, or starts on one that takes several steps. Does nothing when all are posted.
    void step();
    [[nodiscard]] bool has_error() const { return error_at_.has_value(); }
    void post_nothing() { remaining_ = 0; }
    [[nodiscard]] bool is_finished() const { return remaining_ == 0; }
    // Once nothing more can happen.
    void check_atomics();

private:
    // A key that the receiver has made for one request.
    struct Lease {
        queue::RegionKind kind;
        test::Mr region;
        Key key;
    };
    enum class Revocation : u8 { afterwards, then_used_again, under_traffic };

    [[nodiscard]] bool chance(u64 one_in) const { return random_() % one_in == 0; }
    u32 choose_opcode();
    u32 choose_size(u32 opcode);
    static RequestPointer plain(const abi::SendWqe& wqe);
    RequestPointer make_transfer(u32 opcode, u32 size);
    RequestPointer make_atomic();
    void post(const RequestPointer& request);

    void post_with_lease(Revocation revocation);
    void use_lease(const Lease& lease, const RequestPointer& request, Revocation revocation);
    void revoke(const Lease& lease, const std::function<void()>& then);
    [[nodiscard]] static abi::SendWqe binding(const Lease& lease, Key mr, ConstBytes bytes);

    // Whether a key may be revoked while the poster's library is using it.
    [[nodiscard]] bool races_with_library() const;
    void post_error();
    RequestPointer with_bad_local_memory();
    RequestPointer with_bad_remote_memory();
    RequestPointer with_bad_receive();

    Stream& stream_;
    Stream& back_;
    Node& sender_;
    Node& receiver_;
    Random& random_;
    Record& record_;
    u64 remaining_;
    // How many requests remain when the one that fails is posted.
    std::optional<u64> error_at_;
    // Only short WRITEs and SENDs, which come in runs for the fast paths.
    bool is_short_;
    // A request has been posted that nothing behind it can pass.
    bool is_blocked_ = false;
    RequestPointer last_write_;
    abi::Sge word_{};
    u64 word_value_ = 0;
};

}  // namespace pvroce::sim

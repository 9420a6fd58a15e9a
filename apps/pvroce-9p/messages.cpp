#include "apps/pvroce-9p/messages.hpp"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>

namespace pvroce::ninep {
namespace {

enum class Type : u8 { create = 14, make_node = 18, set_attributes = 26, version = 100, attach = 104 };

template <class Number>
void append(std::vector<u8>& message, Number number) {
    message.insert(message.end(), bytes_of(number).begin(), bytes_of(number).end());
    store(message.data(), static_cast<u32>(message.size()));
}

void append_text(std::vector<u8>& message, std::string_view text) {
    append(message, static_cast<u16>(text.size()));
    for (const char letter : text) append(message, letter);
}

// Takes fields off the front of a message. One that is not there reads as zeros, and marks the message as malformed.
class Fields {
public:
    explicit Fields(Bytes rest) : rest_{rest} {}

    Bytes take(std::size_t size) {
        is_whole_ = is_whole_ && size <= rest_.size();
        if (!is_whole_) return Bytes{zeros_}.first(std::min(size, zeros_.size()));
        return std::exchange(rest_, rest_.subspan(size)).first(size);
    }
    u8* word() { return take(sizeof(u32)).data(); }
    std::string_view text() {
        const Bytes letters = take(load<u16>(take(sizeof(u16)).data()));
        return {reinterpret_cast<const char*>(letters.data()), letters.size()};
    }
    [[nodiscard]] bool is_whole() const { return is_whole_; }

private:
    Bytes rest_;
    bool is_whole_ = true;
    std::array<u8, sizeof(u32)> zeros_{};
};

// Such a file would give whoever runs it on the host the server's identity.
void drop_set_id_bits(u8* mode) { store<u32>(mode, load<u32>(mode) & ~u32{S_ISUID | S_ISGID}); }

}  // namespace

std::vector<u8> version_request() {
    std::vector<u8> message{0, 0, 0, 0, raw(Type::version), 0xff, 0xff};
    append(message, largest_message);
    append_text(message, "9P2000.L");
    return message;
}

ConstBytes sanitize_request(Bytes request, const std::string& folder, u32 user, std::vector<u8>& scratch) {
    if (request.size() < header_size || load<u32>(request.data()) != request.size()) return {};
    Fields fields{request.subspan(header_size)};
    // The first field is a file id, or in a Tversion the largest message size.
    u8* const first = request.size() >= header_size + sizeof(u32) ? fields.word() : nullptr;
    switch (first != nullptr ? Type{request[4]} : Type{}) {
    case Type::version: store(first, std::min(load<u32>(first), largest_message)); break;
    case Type::create: fields.text(); [[fallthrough]];
    case Type::set_attributes:
        fields.word();
        drop_set_id_bits(fields.word());
        break;
    case Type::make_node:
        fields.text();
        drop_set_id_bits(fields.word());
        break;
    case Type::attach: {
        fields.word();
        fields.text();
        const std::filesystem::path name = std::filesystem::path{fields.text()} / "";
        const bool is_export =
            name.empty() || name == "/" || name.lexically_normal() == std::filesystem::path{folder} / "";
        scratch.assign(request.begin(), request.begin() + header_size + sizeof(u32));
        constexpr u32 no_authentication = ~0U;
        append(scratch, no_authentication);
        append_text(scratch, "");
        // diod refuses a name that is not a path.
        append_text(scratch, is_export ? "/" : "-");
        append(scratch, user);
        request = scratch;
        break;
    }
    default: break;
    }
    return fields.is_whole() ? request : Bytes{};
}

ConstBytes read_message(int stream, Bytes room) {
    const auto fill = [stream](Bytes part) {
        while (!part.empty()) {
            const ssize_t count = TEMP_FAILURE_RETRY(recv(stream, part.data(), part.size(), MSG_WAITALL));
            if (count <= 0) return false;
            part = part.subspan(count);
        }
        return true;
    };
    if (!fill(room.first(sizeof(u32)))) return {};
    const auto size = load<u32>(room.data());
    if (size < header_size || size > room.size() || !fill(room.first(size).subspan(sizeof(u32)))) return {};
    return room.first(size);
}

}  // namespace pvroce::ninep

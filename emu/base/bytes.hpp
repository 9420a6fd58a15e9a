// Unaligned and big-endian access to bytes.
#pragma once

#include <bit>
#include <cstring>
#include <span>

#include "emu/base/types.hpp"

namespace pvroce {

static_assert(std::endian::native == std::endian::little, "the PVRDMA structures are used in host order");

using Bytes = std::span<u8>;
using ConstBytes = std::span<const u8>;

inline constexpr u32 cache_line = 64;

// Fetches a cache line for writing, away from any other core. Without -mprfchw the compiler's builtin would fetch it
// only for reading.
inline void prefetch_for_write(const u8* line) {
#ifdef __x86_64__
    asm("prefetchw %0" : : "m"(*line));
#else
    __builtin_prefetch(line, 1);
#endif
}

template <class T>
T load(const u8* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
void store(u8* to, const T& value) {
    std::memcpy(to, &value, sizeof value);
}

// memcpy(), without the call for the sizes at which that is most of its cost.
inline void copy_short(u8* to, const u8* from, std::size_t size) {
    const auto ends = [=]<std::size_t Part>(std::integral_constant<std::size_t, Part>) {
        std::memcpy(to, from, Part);
        std::memcpy(to + size - Part, from + size - Part, Part);
    };
    if (size > 64 || size < 8) {
        std::memcpy(to, from, size);
    } else if (size >= 32) {
        ends(std::integral_constant<std::size_t, 32>{});
    } else if (size >= 16) {
        ends(std::integral_constant<std::size_t, 16>{});
    } else {
        ends(std::integral_constant<std::size_t, 8>{});
    }
}

constexpr u16 swap_bytes(u16 value) { return __builtin_bswap16(value); }
constexpr u32 swap_bytes(u32 value) { return __builtin_bswap32(value); }
constexpr u64 swap_bytes(u64 value) { return __builtin_bswap64(value); }

template <class T>
T load_big(const u8* from) {
    return swap_bytes(load<T>(from));
}

template <class T>
void store_big(u8* to, std::type_identity_t<T> value) {
    store(to, swap_bytes(value));
}

template <class T>
ConstBytes bytes_of(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    return {reinterpret_cast<const u8*>(&value), sizeof value};
}

template <class T>
Bytes writable_bytes_of(T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    return {reinterpret_cast<u8*>(&value), sizeof value};
}

// Copies from memory that a client may be changing. The barrier stops the compiler from reading it again later.
template <class T>
void load_once(T& value, const u8* shared) {
    std::memcpy(&value, shared, sizeof value);
    asm volatile("" ::: "memory");
}

template <class T>
T load_once(const u8* shared) {
    T value = load<T>(shared);
    asm volatile("" ::: "memory");
    return value;
}

}  // namespace pvroce

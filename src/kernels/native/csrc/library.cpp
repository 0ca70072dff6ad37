// This file defines the C interface. It is compiled once for each instruction set.
#include "fields.h"
#include "machine.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define KERNEL(name, Arguments)                                           \
    EXPORT void headrace_##Arguments(const Step* step, const void* op) { \
        name(*step, *static_cast<const Arguments*>(op));                  \
    }

KERNEL(embed, Embed)
KERNEL(embed_bag, EmbedBag)
KERNEL(read_rows, ReadRows)
KERNEL(write_rows, WriteRows)
KERNEL(affine, Affine)
KERNEL(norm, Norm)
KERNEL(pool, Pool)
KERNEL(linear, Linear)
KERNEL(head_linear, HeadLinear)
KERNEL(copy, Copy)
KERNEL(rope_table, RopeTable)
KERNEL(write_cache, WriteCache)
KERNEL(attention, Attention)
KERNEL(gate, Gate)
KERNEL(convolve, Convolve)
KERNEL(scan, Scan)
KERNEL(route, Route)
KERNEL(experts, Experts)
KERNEL(drop_rows, DropRows)
KERNEL(copy_blocks, CopyBlocks)
KERNEL(sample, Sample)

struct Call {
    void (*kernel)(const Step*, const void*);
    const void* op;
};

EXPORT void headrace_replay(const Step* step, const Call* calls, int64_t count) {
    FlushSubnormals flush;
    for (int64_t i = 0; i < count; i++) calls[i].kernel(step, calls[i].op);
}

EXPORT const char* headrace_structs() {
    static const std::string text = describe_structs();
    return text.c_str();
}

EXPORT void headrace_pack(const Pack* op) { op->matrix->encoding ? pack_coded(*op) : pack(*op); }
EXPORT Team* headrace_open_team(int64_t threads) { return new Team(threads); }
EXPORT void headrace_close_team(Team* team) { delete team; }
EXPORT void headrace_read(const uint8_t* from, int64_t bytes, int64_t threads) { read_memory(from, bytes, threads); }

EXPORT int64_t headrace_multiply(int64_t bits, int64_t threads) {
    if (bits == 32) return multiply_in_cache<Float32>(threads);
    if (bits == 16) return multiply_in_cache<Pairs16>(threads);
    return bits == 4 && SHORT_SUM_DEPTH ? multiply_in_cache<Nibbles>(threads) : multiply_in_cache<Quads8>(threads);
}

// Returns how many of portable, avx2, avx512 and avx512_vnni this CPU and OS can run. Call it in the portable build.
EXPORT int64_t headrace_supported_variants() {
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) return 2;
    if (!__builtin_cpu_supports("avx512vl")) return 2;
    return __builtin_cpu_supports("avx512vnni") ? 4 : 3;
#else
    return 1;
#endif
}

// Returns whether this CPU can run portable_dotprod, a faster and bit-identical build of the portable variant. On a Mac
// the portable variant is already built that way.
EXPORT int64_t headrace_has_arm_dot_product() {
#if defined(__aarch64__) && defined(__linux__)
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
    return 0;
#endif
}

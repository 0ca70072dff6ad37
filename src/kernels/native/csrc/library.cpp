// This file defines the C interface. It is compiled once for each instruction set.
#include "fields.h"
#include "machine.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define KERNEL(name, Arguments)                                           \
    EXPORT void headrace_##Arguments(const Step* step, const void* op) { \
        name(*step, *static_cast<const Arguments*>(op));                  \
    }

KERNEL(embed, Embed)
KERNEL(hash_ngrams, HashNgrams)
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
KERNEL(rotate_neighbours, Rotate)
KERNEL(mix, Mix)
KERNEL(stream_weights, StreamWeights)
KERNEL(similarity, Similarity)
KERNEL(write_cache, WriteCache)
KERNEL(attention, Attention)
KERNEL(compress, Compress)
KERNEL(select_entries, Select)
KERNEL(sparse_attention, SparseAttention)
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

EXPORT void headrace_replay(Step* step, Team* team, const Call* calls, int64_t count) {
    step->team = team;
    FlushSubnormals flush;
    for (int64_t i = 0; i < count; i++) calls[i].kernel(step, calls[i].op);
}

EXPORT const char* headrace_structs() {
    static const std::string text = describe_structs();
    return text.c_str();
}

EXPORT void headrace_pack(const Pack* op) {
    FlushSubnormals flush;
    op->matrix->encoding ? pack_coded(*op) : pack_floats(*op);
}

EXPORT Team* headrace_open_team(int64_t threads) { return new Team(threads); }
EXPORT void headrace_close_team(Team* team) { delete team; }
EXPORT void headrace_read(const uint8_t* from, int64_t bytes, int64_t threads) { read_memory(from, bytes, threads); }

EXPORT int64_t headrace_multiply(int64_t bits, int64_t threads) {
    if (bits == 32) return multiply_in_cache<Float32>(threads);
    if (bits == 16) return multiply_in_cache<Pairs16>(threads);
    if (HAS_QUAD_DOT || HAS_BYTE_PRODUCTS) {
        return bits < 8 ? multiply_in_cache<Quads<true>>(threads) : multiply_in_cache<Quads<false>>(threads);
    }
    return multiply_in_cache<Pairs16>(threads);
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

// Returns whether this CPU has int8 tiles that Linux offers. With `request`, it also asks Linux to let the process use
// them, which enlarges every thread's signal frames, and fails if a thread's alternate signal stack is too small.
EXPORT int64_t headrace_has_amx([[maybe_unused]] int64_t request) {
#if defined(__x86_64__) && defined(__linux__)
    constexpr int GET_SUPPORTED = 0x1021, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18, TILES_AND_INT8 = 3 << 24;
    unsigned a, b, c, d;
    uint64_t offered = 0;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & TILES_AND_INT8) != TILES_AND_INT8) return 0;
    if (syscall(SYS_arch_prctl, GET_SUPPORTED, &offered) || !(offered >> TILE_DATA & 1)) return 0;
    return !request || !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
    return 0;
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

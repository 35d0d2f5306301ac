/* Vectors, and the one inner loop that all matrix products use.
 *
 * GCC's and Clang's vector extensions make this AVX-512, AVX2, NEON or SSE, as the compiler's flags say.
 */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* TILE rows of two vectors each, and their operands, fill the registers. One row more would spill. */
#if defined(__AVX512F__)
enum { LANES = 16, TILE = 12 };
#define EVERY_OTHER(n) n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14, n + 16, n + 18, n + 20, n + 22, n + 24, n + 26, n + 28, n + 30
#elif defined(__AVX2__)
enum { LANES = 8, TILE = 5 };
#define EVERY_OTHER(n) n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14
#else
#define EVERY_OTHER(n) n, n + 2, n + 4, n + 6
#if defined(__aarch64__)
enum { LANES = 4, TILE = 12 };
#else
enum { LANES = 4, TILE = 4 };
#endif
#endif
enum { PANEL = 2 * LANES, LINE = 64, AHEAD = 2048 /* bytes of weights that are prefetched */ };

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t half_vec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec larger(vec a, vec b) { return blend(a > b, a, b); }

/* Lane i of the result is the sum of the lanes of parts[i]. The parts are overwritten. */
INLINE vec sum_each(vec parts[LANES]) {
    UNROLLED for (int count = LANES / 2; count; count /= 2)
        UNROLLED for (int i = 0; i < count; i++) {
            vec a = parts[2 * i], b = parts[2 * i + 1];
#if defined(__clang__)
            parts[i] = __builtin_shufflevector(a, b, EVERY_OTHER(0)) + __builtin_shufflevector(a, b, EVERY_OTHER(1));
#else
            parts[i] = __builtin_shuffle(a, b, (ivec){EVERY_OTHER(0)}) + __builtin_shuffle(a, b, (ivec){EVERY_OTHER(1)});
#endif
        }
    return parts[0];
}

/* Vector number `index` of some numbers in fp32 or bf16. */
INLINE vec load(const char *numbers, size_t index, const int is_bf16) {
    return is_bf16 ? (vec)(__builtin_convertvector(((const half_vec *)numbers)[index], uvec) << 16) : ((const vec *)numbers)[index];
}

/* e to the x, for x up to 88, within two units of the last place. It is 0 below -87, and a NaN stays one. */
INLINE vec exponential(vec x) {
    const float shift = 0x1.8p23f; /* adding it rounds to a whole number, which is then in the low bits */
    vec whole = x * 1.44269504089f + shift;
    vec n = whole - shift;
    vec r = x - n * 0.693145751953125f - n * 1.42860682e-6f;
    vec p = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)))))));
    return blend(x < -87, splat(0), p * (vec)(((uvec)whole << 23) + (127u << 23)));
}

INLINE float from_bf16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return value != value ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* How the right side of a product holds each of its rows. */
typedef enum {
    FP32,     /* two vectors */
    BF16,     /* one vector: the low halves of its lanes are the first LANES columns, and the high halves the others */
    INT8,     /* for each GROUP of rows, a vector of scales as in BF16; then a vector for each two rows, a byte a number */
    ONE_FP32, /* two vectors, of which only the first is used */
} Format;
enum { GROUP = 32, GROUP_VECTORS = 1 + GROUP / 2 };

/* Row k of a group in INT8. */
INLINE void dequantise(const uvec *group, const int k, vec *first, vec *second) {
    uvec scales = group[0], bytes = group[1 + k / 2];
    *first = __builtin_convertvector((ivec)(bytes << (24 - k % 2 * 16)) >> 24, vec) * (vec)(scales << 16);
    *second = __builtin_convertvector((ivec)(bytes << (16 - k % 2 * 16)) >> 24, vec) * (vec)(scales & 0xffff0000u);
}

/* sums[i][:] += left[i * row_step + k * k_step] * right[k][:], for `rows` rows and `depth` values of k.
 *
 * Each sum takes its terms in the order of k, whatever the other rows are. So a row's result doesn't depend on the
 * batch. One line from `prefetch` on is asked for at each k.
 */
INLINE void multiply_tile(const int rows, const Format format, const float *left, size_t row_step, size_t k_step,
                          const void *right, int depth, const char *prefetch, size_t prefetch_step, vec (*sums)[2]) {
    vec low[TILE], high[TILE];
    UNROLLED for (int i = 0; i < rows; i++) low[i] = sums[i][0], high[i] = sums[i][1];
    for (int start = 0; format == INT8 && start < depth; start += GROUP, right = (const uvec *)right + GROUP_VECTORS)
        UNROLLED for (int k = 0; k < GROUP; k++, left += k_step, prefetch += prefetch_step) {
            vec first, second;
            if (k % 2) __builtin_prefetch(prefetch);
            dequantise(right, k, &first, &second);
            UNROLLED for (int i = 0; i < rows; i++) low[i] += left[i * row_step] * first, high[i] += left[i * row_step] * second;
        }
    for (int k = 0; format != INT8 && k < depth; k++, left += k_step, prefetch += prefetch_step) {
        vec first, second;
        __builtin_prefetch(prefetch);
        if (format == BF16) {
            uvec pair = ((const uvec *)right)[k];
            first = (vec)(pair << 16), second = (vec)(pair & 0xffff0000u);
        } else {
            first = ((const vec *)right)[2 * k], second = ((const vec *)right)[2 * k + 1];
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            low[i] += left[i * row_step] * first;
            if (format != ONE_FP32) high[i] += left[i * row_step] * second;
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) sums[i][0] = low[i], sums[i][1] = high[i];
}

/* The same for any number of rows up to TILE, each with code of its own. */
#define ROWS(n)                                                                                                   \
    case n:                                                                                                       \
        if (n <= TILE) multiply_tile(MIN(n, TILE), format, left, row_step, k_step, right, depth, prefetch, prefetch_step, sums); \
        break;
INLINE void multiply(int rows, const Format format, const float *left, size_t row_step, size_t k_step,
                     const void *right, int depth, const char *prefetch, size_t prefetch_step, vec (*sums)[2]) {
    switch (rows) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12) }
}

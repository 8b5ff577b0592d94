// Comes before each of the decoder's kernels. Vendor differences live here and in matrix.hip, and
// nothing else assumes a wave size. Sums are in f32 and in a fixed order.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define WAVE HIPGRAPH_WAVE_SIZE
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define MINUS_INFINITY __uint_as_float(0xff800000u)

// The values of WEIGHT_TYPE and INPUT_TYPE.
#define BF16 0
#define F16 1
#define F32 2

struct __attribute__((aligned(16))) Chunk { u32 words[4]; };
struct __attribute__((aligned(8))) Pair { float a, b; };

// One row of a step. Only `embed` writes rows, and it overlaps nothing, so the other kernels may
// read them before they wait. Live rows come first.
struct __attribute__((aligned(16))) Row {
  u32 slot;     // the sequence, and its part of the KV cache
  u32 position;
  u32 length;   // position + 1, or 0 in a pad row
  u32 settled;  // positions below this were written by earlier steps
};

// What the device knows of a sequence. `pick` advances it, so the host need not.
struct Sequence { u32 token, position; u64 seed; float temperature, top_p; u32 top_k, unused; };

#ifdef __HIP_DEVICE_COMPILE__

INLINE float shuffle_xor(float value, int mask) { return __shfl_xor(value, mask); }

// Reads memory that is read once, and keeps it out of the nearest cache.
INLINE Chunk load_streaming(const void* from) {
  typedef u32 Words __attribute__((ext_vector_type(4)));
  return __builtin_bit_cast(Chunk, __builtin_nontemporal_load((const Words*)from));
}

INLINE float from_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
INLINE u16 round_to_f16(float value) { return __builtin_bit_cast(u16, (_Float16)value); }

#else

INLINE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Not ld.global.nc, which the assembler moves below hipgraph_wait() to save registers.
INLINE Chunk load_streaming(const void* from) {
  Chunk chunk;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]), "=r"(chunk.words[3])
               : "l"(from));
  return chunk;
}

INLINE float from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE u16 round_to_f16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#endif

// Reduces over the lanes whose numbers differ only in the bits from FROM up to TO.
template <int FROM = 1, int TO = WAVE> INLINE float lanes_sum(float value) {
  UNROLL for (int mask = FROM; mask < TO; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

template <int FROM = 1, int TO = WAVE> INLINE float lanes_max(float value) {
  UNROLL for (int mask = FROM; mask < TO; mask *= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

// Reduces over the block, for every thread. `shared` has a float for each wave.
template <bool MAX> INLINE float block_reduce(float value, float* shared) {
  value = MAX ? lanes_max(value) : lanes_sum(value);
  __syncthreads();
  if (threadIdx.x % WAVE == 0) shared[threadIdx.x / WAVE] = value;
  __syncthreads();
  value = shared[0];
  UNROLL for (int wave = 1; wave < THREADS / WAVE; wave++) {
    value = MAX ? fmaxf(value, shared[wave]) : value + shared[wave];
  }
  return value;
}

// True in the last of `count` blocks to get here, which then sees what the others wrote. It never
// spins, and it leaves the ticket at zero.
INLINE bool arrives_last(u32* ticket, u32 count) {
  __shared__ u32 arrival;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) arrival = atomicAdd(ticket, 1u);
  __syncthreads();
  if (arrival != count - 1) return false;
  if (threadIdx.x == 0) *ticket = 0;
  __threadfence();
  return true;
}

// A number type: how it is stored, and its conversions.
template <int TYPE> struct Number {
  typedef u16 Stored;
  static constexpr int CHUNKS = 1;  // in eight elements

  static INLINE float widen(u16 bits) { return TYPE == F16 ? from_f16(bits) : __uint_as_float((u32)bits << 16); }

  // Rounds to nearest, ties to even. What is too large for an f16 becomes NaN, which reaches the
  // logits. An infinity might not: a key can score minus infinity, which the softmax ignores.
  static INLINE u16 narrow(float value) {
    if (TYPE == F16) return fabsf(value) < 65520.f ? round_to_f16(value) : 0x7e00;
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }

  // Element `i` of eight.
  static INLINE float at(const Chunk* chunks, int i) {
    u32 word = chunks->words[i / 2];
    if (TYPE == F16) return from_f16(i % 2 ? word >> 16 : word);
    return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
  }

  static INLINE void store(u16* to, Pair pair) { *(u32*)to = narrow(pair.a) | (u32)narrow(pair.b) << 16; }
};

template <> struct Number<F32> {
  typedef float Stored;
  static constexpr int CHUNKS = 2;
  static INLINE float widen(float value) { return value; }
  static INLINE float narrow(float value) { return value; }
  static INLINE float at(const Chunk* chunks, int i) { return __uint_as_float(chunks[i / 4].words[i % 4]); }
  static INLINE void store(float* to, Pair pair) { *(Pair*)to = pair; }
};

typedef Number<WEIGHT_TYPE> Weight;
typedef Number<INPUT_TYPE> Input;  // what the products read
typedef Number<F16> Cached;

// A layer's KV cache is [slot][KV head][capacity][key, value][HEAD_PITCH]. Returns the key's index.
INLINE u64 cache_index(u32 slot, u32 kv_head, u32 capacity, u32 position) {
  return (((u64)slot * KV_HEADS + kv_head) * capacity + position) * (2 * HEAD_PITCH);
}

// Rotates a pair of the joined [query, key, value] heads of row `index`, unless it is a value, and
// stores it: a query in [row][head][HEAD_PITCH], the others in the cache.
INLINE void rotate_and_store(Pair pair, Pair turn, u32 head, u32 element, u32 index, Row row, float* queries,
                             u16* cache, u32 capacity) {
  if (head < HEADS + KV_HEADS) pair = {pair.a * turn.a - pair.b * turn.b, pair.b * turn.a + pair.a * turn.b};
  if (head < HEADS) {
    *(Pair*)(queries + (index * HEADS + head) * HEAD_PITCH + element) = pair;
  } else if (head < HEADS + 2 * KV_HEADS && row.length) {
    u64 key = cache_index(row.slot, (head - HEADS) % KV_HEADS, capacity, row.position);
    Cached::store(cache + key + (head - HEADS) / KV_HEADS * HEAD_PITCH + element, pair);
  }
}

// SplitMix64's finaliser.
INLINE u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

// 32 random bits: the value at `counter` of the stream that `seed` names.
INLINE u32 random_bits(u64 seed, u64 counter) {
  return scramble(scramble(seed) + (counter + 1) * 0x9e3779b97f4a7c15ull) >> 32;
}

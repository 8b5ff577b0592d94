// What every kernel of the decoder starts with. Vendor differences live here and in units/, and
// nothing else assumes a wave size. Sums are in f32 and in a fixed order.
//
// A kernel's PARAMETERS and constants are declared beside its twin, in the file of
// src/model/kernels whose first line names it. The model's sizes are in sizes.rs there.
#pragma once

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define WAVE HIPGRAPH_WAVE_SIZE
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define MINUS_INFINITY __uint_as_float(0xff800000u)
#define LOWEST -1e30f  // where a running maximum starts; unlike an infinity, it can be subtracted

// Made from src/model/kernels/structs.rs.
#include "structs.hip"

struct __attribute__((aligned(16))) Chunk { u32 words[4]; };
struct __attribute__((aligned(8))) Pair { float a, b; };

#ifdef __HIP_DEVICE_COMPILE__

// Here the second bound counts the waves on a SIMD, and not blocks. Two leave a thread 256 registers, and
// keep CDNA's sums in the ordinary ones. More would force spills, on cards whose registers differ in number
// though they share a tiling. tests/toolchains checks that the blocks which a grid counts on do fit.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS > 1 ? 2 : 1)

// A wave's loads from global memory end in order, so to wait for one is to wait for all before it. And after
// a branch with a load in it, the compiler no longer knows how many are in flight, and waits for all.
#define ENDS_IN_ORDER true

// No kernel starts early here. A volatile load would be a flat one, with a wait of its own.
#define FRESH

// Keeps the loads above this point from moving down to where they are used.
INLINE void issue_loads() { __builtin_amdgcn_sched_barrier(0); }

// Reads, by the scalar cache, a word that is the same for the whole wave and that this kernel does not write.
INLINE u32 load_uniform(const u32* from) { return *(const __attribute__((address_space(4))) u32*)(u64)from; }

// Unlike __shfl_xor, the cases here make no trip to shared memory's crossbar.
INLINE float shuffle_xor(float value, int mask) {
  constexpr int SWAP_1 = 0xb1, SWAP_2 = 0x4e, FROM_4_ABOVE = 0x104, FROM_4_BELOW = 0x114, ROTATE_8 = 0x128;
  int bits = __float_as_int(value);
  switch (mask) {
    case 1: return __int_as_float(__builtin_amdgcn_update_dpp(0, bits, SWAP_1, 0xf, 0xf, true));
    case 2: return __int_as_float(__builtin_amdgcn_update_dpp(0, bits, SWAP_2, 0xf, 0xf, true));
    case 4: {
      int even_quads = __builtin_amdgcn_update_dpp(bits, bits, FROM_4_ABOVE, 0xf, 0b0101, false);
      return __int_as_float(__builtin_amdgcn_update_dpp(even_quads, bits, FROM_4_BELOW, 0xf, 0b1010, false));
    }
    case 8: return __int_as_float(__builtin_amdgcn_update_dpp(0, bits, ROTATE_8, 0xf, 0xf, true));
#if WAVE == 32
    case 16: return __int_as_float(__builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xfedcba98, false, false));
#endif
    default: return __shfl_xor(value, mask);
  }
}

// Lets a wave's lanes see what each has written to shared memory.
INLINE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "wavefront");
  __builtin_amdgcn_wave_barrier();
}

INLINE void release_fence() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"); }
INLINE void acquire_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent"); }
INLINE float fast_exp2(float value) { return __builtin_amdgcn_exp2f(value); }

// Reads memory that is read once, and keeps it out of the nearest cache. With PART_OF_LINE, other loads
// will soon want the rest of its 128 bytes.
template <bool PART_OF_LINE = false> INLINE Chunk load_streaming(const void* from) {
  typedef u32 Words __attribute__((ext_vector_type(4)));
  return __builtin_bit_cast(Chunk, __builtin_nontemporal_load((const Words*)from));
}

INLINE float from_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
INLINE u16 round_to_f16(float value) { return __builtin_bit_cast(u16, (_Float16)value); }

#else

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
#define ENDS_IN_ORDER false
// Marks what is read before the wait, when the nearest cache may still hold an earlier kernel's.
#define FRESH volatile

INLINE void issue_loads() {}
INLINE u32 load_uniform(const u32* from) { return *from; }
INLINE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
INLINE void sync_wave() { __syncwarp(); }
INLINE void release_fence() { __threadfence(); }
INLINE void acquire_fence() { __threadfence(); }

INLINE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Not ld.global.nc, which the assembler moves below hipgraph_wait() to save registers.
template <bool PART_OF_LINE = false> INLINE Chunk load_streaming(const void* from) {
  Chunk chunk;
#define LOAD_CHUNK(how)                                                                              \
  asm volatile("ld.global.cs" how ".v4.u32 {%0, %1, %2, %3}, [%4];"                                  \
               : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]), "=r"(chunk.words[3]) \
               : "l"(from))
  if constexpr (PART_OF_LINE) LOAD_CHUNK(".L2::128B");
  else LOAD_CHUNK("");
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

// Reads quantised matrices into registers.
// src/model/quant/packing.rs describes the layout.
#pragma once
#include "common/codes.hip"

#define SPAN STRIP_SPAN

// Loads 0, 2, 4, 8 or 16 bytes. With ONCE it is like load_streaming().
template <int BYTES, bool ONCE> INLINE void load_bytes(u32* to, const void* from) {
#ifdef __HIP_DEVICE_COMPILE__
  typedef u32 Words __attribute__((ext_vector_type(BYTES < 4 ? 1 : BYTES / 4)));
  if (BYTES == 2) *to = ONCE ? __builtin_nontemporal_load((const u16*)from) : *(const u16*)from;
  if (BYTES < 4) return;
  Words words = ONCE ? __builtin_nontemporal_load((const Words*)from) : *(const Words*)from;
  UNROLL for (int i = 0; i < BYTES / 4; i++) to[i] = words[i];
#else
#define LOAD_BYTES(how)                                                                                       \
  if (BYTES == 2) asm volatile("ld.global" how ".u16 %0, [%1];" : "=r"(to[0]) : "l"(from));                   \
  if (BYTES == 4) asm volatile("ld.global" how ".u32 %0, [%1];" : "=r"(to[0]) : "l"(from));                   \
  if (BYTES == 8) asm volatile("ld.global" how ".v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from)); \
  if (BYTES == 16) asm volatile("ld.global" how ".v4.u32 {%0, %1, %2, %3}, [%4];"                             \
                                : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
  if (ONCE) { LOAD_BYTES(".cs") } else { LOAD_BYTES(".cg") }
#endif
}

// Where each part of an Item is.
struct Place { const char *codes, *high, *scales, *steps; };

template <int BITS, int CODING, int SCALING> struct Layout : Codes<BITS, CODING, SCALING> {
  static constexpr int PLANE_WORDS = BITS < 4 ? 2 : 4, PLANES = BITS / PLANE_WORDS, HIGH_WORDS = BITS % PLANE_WORDS;
  static constexpr int SCALE_BYTES = SCALING == UNSCALED                                                      ? 0
                                     : CODING == SMALL_GRID                                                   ? 2
                                     : SCALING == POWER_OF_TWO || SCALING == WIDE || SCALING == NESTED_SIGNED ? 4
                                     : SCALING == SCALE_AND_OFFSET                                            ? 16
                                                                                                              : 8;
  static constexpr int STEP_BYTES = SCALING == NESTED || SCALING == NESTED_NIBBLES                                  ? 4
                                    : SCALING == NESTED_SIGNED || SCALING == NESTED_HALVES || SCALING == NESTED_ODD ? 2
                                                                                                                    : 0;
  // Whether each half of a group has its own word of scales.
  static constexpr bool BY_HALVES = SCALING == NESTED_HALVES || SCALING == NESTED_NIBBLES || CODING == LARGE_GRID;
  static constexpr int CODE_BYTES = 16 * SPAN * BITS / 8, RECORD_BYTES = CODE_BYTES + 16 * SCALE_BYTES;

  static INLINE u32 strip_bytes(u32 spans) { return spans * (RECORD_BYTES + 8 * STEP_BYTES); }

  // Moves down, along and across. Two moves add up unless both have an odd `span`, or an odd `quarter`.
  static INLINE Place moved(Place from, u32 span, u32 row, u32 quarter) {
    u32 record = span * RECORD_BYTES, item = 4 * row + quarter;
    return {from.codes + (record + 4 * PLANE_WORDS * item), from.high + (record + 4 * HIGH_WORDS * item),
            from.scales + (record + SCALE_BYTES * row + (BY_HALVES ? quarter / 2 * 4 : 0)),
            from.steps + STEP_BYTES * (span / 2 * 16 + row)};
  }

  // The first item of a strip.
  static INLINE Place start(const char* strip, u32 spans) {
    return {strip, strip + 256 * PLANE_WORDS, strip + CODE_BYTES, strip + spans * RECORD_BYTES};
  }

  // Reads the item `further` bytes past `at`. With ONCE, no other block reads it.
  template <bool ONCE> static INLINE void fetch(Item& item, Place at, u32 further = 0) {
    UNROLL for (int p = 0; p < PLANES; p++) {
      load_bytes<4 * PLANE_WORDS, ONCE>(item.codes + 4 * p, at.codes + further + 1024 * p);
    }
    load_bytes<4 * HIGH_WORDS, ONCE>(item.high, at.high + further);
    load_bytes<BY_HALVES ? 4 : SCALE_BYTES, ONCE>(item.scales, at.scales + further);
    load_bytes<STEP_BYTES, ONCE>(&item.steps, at.steps + further);
  }
};

// A matrix has one to three LAYOUTS, in runs of FIRST_STRIPS, SECOND_STRIPS and the rest. This is
// function<Layout>(...) for the layout of strip number `strip`.
#define IN_LAYOUT_OF(strip, function, ...)                                                           \
  (LAYOUTS == 1 || (strip) < FIRST_STRIPS                   ? function<FIRST_LAYOUT>(__VA_ARGS__)    \
   : LAYOUTS == 2 || (strip) < FIRST_STRIPS + SECOND_STRIPS ? function<SECOND_LAYOUT>(__VA_ARGS__)   \
                                                            : function<THIRD_LAYOUT>(__VA_ARGS__))

INLINE const char* strip_address(const void* weights, u32 strip, u32 spans) {
  u32 first = LAYOUTS > 1 ? min(strip, (u32)FIRST_STRIPS) : strip;
  u32 second = LAYOUTS > 2 ? min(strip - first, (u32)SECOND_STRIPS) : strip - first;
  return (const char*)weights + (u64)first * FIRST_LAYOUT::strip_bytes(spans) +
         (u64)second * SECOND_LAYOUT::strip_bytes(spans) +
         (u64)(strip - first - second) * THIRD_LAYOUT::strip_bytes(spans);
}

// An expert's matrix.
INLINE const char* packed_matrix(const void* weights, u32 expert, u32 outputs, u32 spans) {
  return (const char*)weights + expert * (strip_address(weights, outputs / 16, spans) - (const char*)weights);
}

// The stored row of output `n`. With APART, even outputs are the first run and odd ones the second.
INLINE u32 stored_row(u32 n) { return APART ? n % 2 * 16 * FIRST_STRIPS + n / 2 : n; }

// A thread's item of the weights of output `n`, span after span. Four adjacent threads take the quarters.
struct ItemReader {
  Item item;

  INLINE void fetch(const void* weights, u32 spans, u32 span, u32 n) {
    u32 row = stored_row(n);
    IN_LAYOUT_OF(row / 16, fetch_in, strip_address(weights, row / 16, spans), spans, span, row % 16);
  }

  INLINE Chunk unpack(u32 n, int group, const u32* grid = GRID) {
    return IN_LAYOUT_OF(stored_row(n) / 16, unpack_in, grid, group);
  }

  template <class Layout> INLINE void fetch_in(const char* strip, u32 spans, u32 span, u32 row) {
    Layout::template fetch<false>(item, Layout::moved(Layout::start(strip, spans), span, row, threadIdx.x % 4));
  }

  template <class Layout> INLINE Chunk unpack_in(const u32* grid, int group) {
    return Layout::unpack(item, grid, threadIdx.x % 4, group);
  }
};

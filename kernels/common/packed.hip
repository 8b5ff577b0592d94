// Reads quantised matrices, and unpacks their weights to f16 in registers.
// src/model/quant/packing.rs describes the layout.
#pragma once
#include "units/halves.hip"

#define SPAN STRIP_SPAN

// Loads 0, 1, 2 or 4 words. With ONCE it is like load_streaming().
template <int COUNT, bool ONCE> INLINE void load_words(u32* to, const void* from) {
#ifdef __HIP_DEVICE_COMPILE__
  typedef u32 Words __attribute__((ext_vector_type(COUNT ? COUNT : 1)));
  if (!COUNT) return;
  Words words = ONCE ? __builtin_nontemporal_load((const Words*)from) : *(const Words*)from;
  UNROLL for (int i = 0; i < COUNT; i++) to[i] = words[i];
#else
#define LOAD_WORDS(how)                                                                                       \
  if (COUNT == 1) asm volatile("ld.global" how ".u32 %0, [%1];" : "=r"(to[0]) : "l"(from));                   \
  if (COUNT == 2) asm volatile("ld.global" how ".v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from)); \
  if (COUNT == 4) asm volatile("ld.global" how ".v4.u32 {%0, %1, %2, %3}, [%4];"                              \
                               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
  if (ONCE) { LOAD_WORDS(".cs") } else { LOAD_WORDS(".cg") }
#endif
}

// One quarter of a row's span: eight columns of each of its four groups. What a layout does not use
// takes no register.
struct Item { u32 codes[16], high[2], scales[4], steps; };

// Where each of those is.
struct Place { const char *codes, *high, *scales, *steps; };

template <int BITS, int SCALING> struct Layout {
  static constexpr int PLANES = BITS / 4, HIGH_BITS = BITS % 4;
  static constexpr int SCALE_BYTES =
      SCALING == UNSCALED ? 0 : SCALING == FLOAT_CODES ? 4 : SCALING == SCALE_AND_OFFSET ? 16 : 8;
  static constexpr int CODE_BYTES = 16 * SPAN * BITS / 8, RECORD_BYTES = CODE_BYTES + 16 * SCALE_BYTES;
  static constexpr bool HAS_STEPS = SCALING == NESTED || SCALING == NESTED_HALVES;
  static constexpr bool HAS_OFFSETS = SCALING == NESTED || SCALING == SCALE_AND_OFFSET;

  static INLINE u32 strip_bytes(u32 spans) { return spans * (RECORD_BYTES + (HAS_STEPS ? 32 : 0)); }

  // Moves down, along and across. Two moves add up unless both have an odd `span`, or an odd `quarter`.
  static INLINE Place moved(Place from, u32 span, u32 row, u32 quarter) {
    u32 record = span * RECORD_BYTES, item = 4 * row + quarter;
    return {from.codes + (record + 16 * item), from.high + (record + 4 * HIGH_BITS * item),
            from.scales + (record + SCALE_BYTES * row + (SCALING == NESTED_HALVES ? quarter / 2 * 4 : 0)),
            from.steps + (span / 2 * 64 + 4 * row)};
  }

  // The first item of a strip.
  static INLINE Place start(const char* strip, u32 spans) {
    return {strip, strip + 1024, strip + CODE_BYTES, strip + spans * RECORD_BYTES};
  }

  // Reads the item `further` bytes past `at`. With ONCE, no other block reads it.
  template <bool ONCE> static INLINE void fetch(Item& item, Place at, u32 further = 0) {
    UNROLL for (int p = 0; p < PLANES; p++) load_words<4, ONCE>(item.codes + 4 * p, at.codes + further + 1024 * p);
    load_words<HIGH_BITS, ONCE>(item.high, at.high + further);
    load_words<SCALING == NESTED_HALVES ? 1 : SCALE_BYTES / 4, ONCE>(item.scales, at.scales + further);
    load_words<HAS_STEPS, ONCE>(&item.steps, at.steps + further);
  }

  // The item's eight weights of a group.
  static INLINE Chunk unpack(const Item& item, int group) {
    u32 both = scale_and_offset(item, group);
    u32 scale = splat(both, HAS_OFFSETS ? 0 : group % 2), offset = splat(both, 1);
    Chunk weights;
    UNROLL for (int pair = 0; pair < 4; pair++) {
      if (SCALING == UNSCALED) weights.words[pair] = item.codes[4 * pair + group];
      else if (HAS_OFFSETS) weights.words[pair] = halves_fma(codes(item, group, pair), scale, offset);
      else weights.words[pair] = halves_mul(codes(item, group, pair), scale);
    }
    return weights;
  }

 private:
  // Pairs of f16. A mantissa counts in ones at 1024, and in sixteenths at 64.
  static constexpr u32 TWICE = 0x10001, AT_1024 = 0x6400 * TWICE, AT_64 = 0x5400 * TWICE;
  static constexpr u32 ZERO = HAS_OFFSETS ? 0 : TWICE << (BITS - 1);

  // Two codes, less the zero. Their bits go into the mantissa of a constant, which is then taken off.
  static INLINE u32 codes(const Item& item, int group, int pair) {
    if (SCALING == FLOAT_CODES) {
      // A code is its size and then its sign. One product puts a copy of it where an f16 has each,
      // which makes an f16 that is 2^15 times too small. The stored scale makes up 2^6 of that.
      int drop = pair / 3 * 12, lift = pair % 3 * 4;
      u32 copies = (item.codes[group] >> drop & 15 * TWICE << lift) * (0x8100 >> lift);
      return halves_mul(copies & 0x8e00 * TWICE, 0x6000 * TWICE);
    }
    if (BITS == 8) return halves_sub(bytes_plus_1024(item.codes[pair / 2 * 4 + group], pair % 2), AT_1024 + ZERO);
    int lift = pair % 2 * 4, drop = pair / 2 * 8;
    u32 constant = lift ? AT_64 : AT_1024;
    u32 word = and_or(item.codes[group] >> drop, 15 * TWICE << lift, constant);
    if (HIGH_BITS) {
      u32 high = item.high[group * HIGH_BITS / 4];
      int from = group * HIGH_BITS % 4 + drop;
      u32 lined_up = from < 4 ? high << (4 - from) : high >> (from - 4);
      word = and_or(lined_up, ((1 << HIGH_BITS) - 1) * TWICE << 4 << lift, word);
    }
    return halves_sub(word, constant + (ZERO << lift));
  }

  // Without offsets, it is the scales of this group and its neighbour.
  static INLINE u32 scale_and_offset(const Item& item, int group) {
    if (SCALING == SCALE) return item.scales[group / 2];
    if (SCALING == FLOAT_CODES) return item.scales[0] << group / 2 * 8 & 0xff00 * TWICE;
    if (SCALING == SCALE_AND_OFFSET) return item.scales[group];
    if (SCALING == NESTED) {
      u32 excess = halves_mul(item.steps, AT_1024 | 0x8000 * TWICE);
      return halves_fma(bytes_plus_1024(item.scales[group / 2], group % 2), item.steps, excess);
    }
    if (SCALING == UNSCALED) return 0;
    return halves_mul(halves_sub(bytes_plus_1024(item.scales[0], group / 2), AT_1024 + 128 * TWICE), item.steps);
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

// A thread's item of the weights of output `n`, span after span.
struct ItemReader {
  Item item;

  INLINE void fetch(const void* weights, u32 spans, u32 span, u32 n, u32 quarter) {
    u32 row = stored_row(n);
    IN_LAYOUT_OF(row / 16, fetch_in, strip_address(weights, row / 16, spans), spans, span, row % 16, quarter);
  }

  INLINE Chunk unpack(u32 n, int group) { return IN_LAYOUT_OF(stored_row(n) / 16, unpack_in, group); }

  template <class Layout> INLINE void fetch_in(const char* strip, u32 spans, u32 span, u32 row, u32 quarter) {
    Layout::template fetch<false>(item, Layout::moved(Layout::start(strip, spans), span, row, quarter));
  }

  template <class Layout> INLINE Chunk unpack_in(int group) { return Layout::unpack(item, group); }
};

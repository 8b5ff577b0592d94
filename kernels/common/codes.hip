// Unpacks quantised weights to f16 in registers. src/model/quant/packing.rs describes where their bits
// are, and blocks.rs beside it what they stand for.
#pragma once
#include "units/halves.hip"

// One quarter of a row's span: eight columns of each of its four groups. What a layout does not use
// takes no register.
struct Item { u32 codes[16], high[2], scales[4], steps; };

static __device__ const u32 GRID[] = {GRID_POINTS};
#define POINTS (u32)(sizeof(GRID) / sizeof(u32))  // 1 unless a layout is on the grid

// Copies GRID to shared memory, which serves a wave's scattered reads faster than the cache does. And where loads
// end in order, a point from GRID itself would wait for all the weights in flight. A barrier must follow.
INLINE void stage_grid(u32* to) {
  UNROLL for (u32 first = 0; POINTS > 1 && first < POINTS; first += THREADS) {
    u32 point = ENDS_IN_ORDER ? min(first + threadIdx.x, POINTS - 1) : first + threadIdx.x;
    if (point < POINTS) to[point] = GRID[point];
  }
}

template <int BITS, int CODING, int SCALING> struct Codes {
  // The item's eight weights of a group. `grid` is GRID or a copy.
  static INLINE Chunk unpack(const Item& item, const u32* grid, u32 quarter, int group) {
    u32 both = scale_and_offset(item, group);
    u32 scale = splat(both, HAS_OFFSETS || ON_GRID || SCALING == WIDE ? 0 : group % 2), offset = splat(both, 1);
    Chunk weights;
    UNROLL for (int pair = 0; pair < 4; pair++) {
      if (SCALING == UNSCALED) weights.words[pair] = item.codes[4 * pair + group];
      else if (HAS_OFFSETS) weights.words[pair] = halves_fma(codes(item, group, pair), scale, offset);
      else if (!ON_GRID) weights.words[pair] = halves_mul(codes(item, group, pair), scale);
      else weights.words[pair] = halves_mul(halves_mul(on_grid(item, grid, quarter, group, pair), TWO_TO_15), scale);
    }
    return weights;
  }

  // These types save an instruction on each pair if their step() is left out, and multiplies the sums.
  static constexpr bool DEFERS_STEP = SCALING == NESTED_SIGNED || SCALING == NESTED_ODD;
  static INLINE float step(const Item& item) { return from_f16(item.steps) * (ON_GRID ? 0x1p12f : 0x1p14f); }

  // A level is then a subnormal, and its multiple 2^10 times too large.
  static INLINE Chunk unpack_without_step(const Item& item, const u32* grid, u32 quarter, int group) {
    u32 both = ON_GRID ? odd_multiple(item, group, 10) : halves_mul(signed_multiples(item, group), AT_1024);
    u32 multiple = splat(both, ON_GRID ? 0 : group % 2), offset = splat(halves_mul(both, 0x8080 * TWICE), group % 2);
    Chunk weights;
    UNROLL for (int pair = 0; pair < 4; pair++) {
      if (ON_GRID) weights.words[pair] = halves_mul(on_grid(item, grid, quarter, group, pair), multiple);
      else weights.words[pair] = halves_fma(chosen_bytes(CURVE_LEVELS, item.codes[group], pair, 0), multiple, offset);
    }
    return weights;
  }

 private:
  static constexpr bool HAS_OFFSETS = SCALING == NESTED || SCALING == NESTED_NIBBLES || SCALING == SCALE_AND_OFFSET;
  static constexpr bool ON_GRID = CODING == LARGE_GRID || CODING == SMALL_GRID;
  static constexpr u32 TWICE = 0x10001, AT_1024 = 0x6400 * TWICE, TWO_TO_15 = 0x7800 * TWICE;

  // A pair of f16 whose mantissas count in ones from bit number `lift`.
  static INLINE u32 counting_from(int lift) { return AT_1024 - lift * 0x400 * TWICE; }

  // Two codes' levels, less the zero.
  static INLINE u32 codes(const Item& item, int group, int pair) {
    if (CODING == FLOAT4) {
      // A code is its size and then its sign. One product puts a copy of it where an f16 has each,
      // which makes an f16 that is 2^15 times too small. The stored scale makes up 2^6 of that.
      int drop = pair / 3 * 12, lift = pair % 3 * 4;
      u32 copies = (item.codes[group] >> drop & 15 * TWICE << lift) * (0x8100 >> lift);
      return halves_mul(copies & 0x8e00 * TWICE, 0x6000 * TWICE);
    }
    if (CODING == CURVE) {
      return halves_sub(chosen_bytes(CURVE_LEVELS, item.codes[group], pair, 0x64), AT_1024 + 128 * TWICE);
    }
    if (BITS != 8) return whole(item, group, pair);
    u32 word = item.codes[pair / 2 * 4 + group];
    if (CODING != FLOAT8) return halves_sub(bytes_plus_1024(word, pair % 2), AT_1024 + 128 * TWICE);
    // These f16 are 2^8 times too small, which the stored scale makes up.
    return pair % 2 ? and_or(word << 7, 0x3f80 * TWICE, word << 1 & 0x8000 * TWICE) : word & 0xbf80 * TWICE;
  }

  // Codes of two to six bits go into the mantissa of a constant, which is then taken off.
  static INLINE u32 whole(const Item& item, int group, int pair) {
    constexpr int LOW_BITS = BITS < 4 ? BITS : 4, HIGH_BITS = BITS < 8 ? BITS - LOW_BITS : 0, AT_ONCE = 10 / LOW_BITS;
    constexpr u32 ZERO = HAS_OFFSETS ? 0 : TWICE << (BITS - 1);
    int lift = pair % AT_ONCE * LOW_BITS, drop = pair * LOW_BITS - lift;
    u32 word = and_or(low_word(item, group) >> drop, ((1 << LOW_BITS) - 1) * TWICE << lift, counting_from(lift));
    if (HIGH_BITS) {
      u32 high = item.high[group * HIGH_BITS / 4];
      int from = group * HIGH_BITS % 4 + drop;
      u32 lined_up = from < 4 ? high << (4 - from) : high >> (from - 4);
      word = and_or(lined_up, ((1 << HIGH_BITS) - 1) * TWICE << 4 << lift, word);
    }
    return halves_sub(word, counting_from(lift) + (ZERO << lift));
  }

  // Its halves have the low bits of a group's even codes and of its odd ones, in order.
  static INLINE u32 low_word(const Item& item, int group) {
    if (BITS == 2) return item.codes[group / 2] >> group % 2 * 8;
    if (BITS > 3 || group < 2) return item.codes[group];
    if (group == 2) return item.high[0];
    auto blend = [](u32 low, u32 mask, u32 rest) { return low & mask * TWICE | rest & ~(mask * TWICE); };
    return blend(blend(item.codes[0] >> 12, 15, item.codes[1] >> 8), 255, item.high[0] >> 4);
  }

  // Two of a point's magnitudes with their signs, as subnormals that are 2^22 times too small.
  static INLINE u32 on_grid(const Item& item, const u32* grid, u32 quarter, int group, int pair) {
    int at = 2 * group + pair / 2;
    u32 start = CODING == SMALL_GRID ? SMALL_GRID_START : item.scales[0] >> 8 * (quarter % 2) >> (8 + at) & 256;
    u32 point = grid[start | item.codes[at / 4] >> at % 4 * 8 & 255];
    return interleave(point, item.high[0] << (7 - at) & 0x80808080, pair % 2);
  }

  // In the low half, 2n + 1 times 2^`power`. It is 2 (16 + n) - 31.
  static INLINE u32 odd_multiple(const Item& item, int group, int power) {
    u32 plus_16 = and_or(item.scales[0] << 6 >> 4 * group, 15 << 6, counting_from(6));
    return halves_fma(plus_16, (0x4000 + 0x400 * power) * TWICE, (0xcfc0 + 0x400 * power) * TWICE);
  }

  // Those of this group and its neighbour.
  static INLINE u32 signed_multiples(const Item& item, int group) {
    return halves_sub(bytes_plus_1024(item.scales[0], group / 2), AT_1024 + 128 * TWICE);
  }

  // Without offsets, it is the scales of this group and its neighbour, or this group's alone.
  static INLINE u32 scale_and_offset(const Item& item, int group) {
    if (SCALING == UNSCALED) return 0;
    if (SCALING == SCALE) return item.scales[group / 2];
    if (SCALING == POWER_OF_TWO) return item.scales[0] << group / 2 * 8 & 0xff00 * TWICE;
    if (SCALING == SCALE_AND_OFFSET) return item.scales[group];
    if (SCALING == WIDE) return round_to_f16(__uint_as_float(item.scales[0]));
    if (HAS_OFFSETS) {
      u32 multiples = SCALING == NESTED ? bytes_plus_1024(item.scales[group / 2], group % 2)
                                        : and_or(item.scales[0] >> 4 * group, 15 * TWICE, AT_1024);
      return halves_fma(multiples, item.steps, halves_mul(item.steps, AT_1024 | 0x8000 * TWICE));
    }
    return halves_mul(ON_GRID ? odd_multiple(item, group, 7) : signed_multiples(item, group), splat(item.steps, 0));
  }
};

// Random numbers that depend only on a seed and a counter.
#pragma once
#include "common/prelude.hip"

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

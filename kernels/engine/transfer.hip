// The engine's fills, copies and parameter writes. They are kernels because HIP's memset nodes can
// lose their pattern (ROCm/rocm-systems pull 1068), and because kernel nodes can be patched.
// Blocks have THREADS threads, and any grid covers any size.

typedef unsigned char u8;
typedef unsigned long long u64;
struct __attribute__((aligned(16))) Chunk { unsigned words[4]; };
struct Pattern { unsigned words[PATTERN_BYTES / 4]; };
struct Payload { unsigned words[WRITE_BYTES / 4]; };

#define FOR_EACH(i, from, to) \
  for (u64 i = (from) + (u64)blockIdx.x * THREADS + threadIdx.x; i < (to); i += (u64)gridDim.x * THREADS)
#define BYTE_OF(value, i) ((u8)((value).words[(i) / 4] >> (i) % 4 * 8))

// Repeats the first `period` bytes of `pattern`, which the host has repeated to its full length.
extern "C" __global__ void __launch_bounds__(THREADS) fill(u8* to, u64 bytes, u64 period, Pattern pattern) {
  u64 chunks = (u64)to % 16 == 0 && 16 % period == 0 ? bytes / 16 : 0;
  Chunk chunk = {{pattern.words[0], pattern.words[1], pattern.words[2], pattern.words[3]}};
  FOR_EACH(i, 0, chunks) ((Chunk*)to)[i] = chunk;
  FOR_EACH(i, chunks * 16, bytes) to[i] = BYTE_OF(pattern, i % period);
}

struct Rows { u64 count, bytes, to_pitch, from_pitch; };

template <class Unit> __device__ void copy_units(u8* to, const u8* from, Rows rows) {
  u64 width = rows.bytes / sizeof(Unit);
  FOR_EACH(i, 0, width * rows.count) {
    u64 row = rows.count == 1 ? 0 : i / width, column = i - row * width;
    ((Unit*)(to + row * rows.to_pitch))[column] = ((const Unit*)(from + row * rows.from_pitch))[column];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) copy(u8* to, const u8* from, Rows rows) {
  u64 bits = (u64)to | (u64)from | rows.bytes | rows.to_pitch | rows.from_pitch;
  if (bits % 16 == 0) copy_units<Chunk>(to, from, rows);
  else if (bits % 4 == 0) copy_units<unsigned>(to, from, rows);
  else copy_units<u8>(to, from, rows);
}

// One block, with a thread for each byte.
extern "C" __global__ void __launch_bounds__(WRITE_BYTES) write_bytes(u8* to, u64 bytes, Payload payload) {
  if (threadIdx.x < bytes) to[threadIdx.x] = BYTE_OF(payload, threadIdx.x);
}

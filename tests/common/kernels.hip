// Small integer kernels for the engine's tests. Arithmetic wraps, so results compare exactly.
// Those that take a length `n` cover it with any grid. kernels.rs has their Rust twins.

typedef unsigned u32;

#define FOR_EACH(i, n) for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += gridDim.x * blockDim.x)

extern "C" __global__ void affine(u32* to, const u32* from, u32 n, u32 factor, u32 term) {
    hipgraph_release();
    hipgraph_wait();
    FOR_EACH(i, n) to[i] = from[i] * factor + term;
}

// The result depends on the order of calls.
extern "C" __global__ void fold(u32* to, const u32* from, u32 n) {
    hipgraph_wait();
    FOR_EACH(i, n) to[i] = to[i] * 31 + from[i];
}

// As `fold`, with one word for every element.
extern "C" __global__ void fold_word(u32* to, const u32* word, u32 n) {
    hipgraph_wait();
    FOR_EACH(i, n) to[i] = to[i] * 31 + *word;
}

// Reaches its input through a table of one pointer.
extern "C" __global__ void follow(u32* to, const u32* const* table) {
    hipgraph_wait();
    FOR_EACH(i, 1) *to = **table;
}

extern "C" __global__ void count_blocks(u32* total) {
    hipgraph_wait();
    FOR_EACH(i, 1) *total += gridDim.x;
}

// Stores the live rows in their cache slots, and sums all `n` rows, live or not.
extern "C" __global__ void store_rows(
    float* cache, float* sum, const float* rows, const u32* slots, const u32* live, u32 n) {
    hipgraph_wait();
    FOR_EACH(row, *live) cache[slots[row]] = rows[row];
    FOR_EACH(i, 1) {
        *sum = 0;
        for (u32 row = 0; row < n; row++) *sum += rows[row];
    }
}

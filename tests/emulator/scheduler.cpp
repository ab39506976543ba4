// Runs a grid one block at a time. Each thread is a coroutine, and a barrier passes control to the next.
#include <ucontext.h>

struct Index { unsigned x, y, z; };
extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
unsigned exchanged[1024];
alignas(16) char dynamic_shared_memory[227 * 1024];
}

static ucontext_t scheduler, threads[1024];
static char stacks[1024][1 << 16];
static bool finished[1024];
static unsigned current;
static void (*kernel)(const void*);
static const void* parameter;

static Index nth(size_t count, Index extent) {
    return {unsigned(count % extent.x), unsigned(count / extent.x % extent.y), unsigned(count / extent.x / extent.y)};
}

static void run_thread() {
    kernel(parameter);
    finished[current] = true;
}

extern "C" void __syncthreads() { swapcontext(&threads[current], &scheduler); }

extern "C" void run_grid(void (*entry)(const void*), const void* argument, unsigned grid_x, unsigned grid_y,
                         unsigned grid_z, unsigned x, unsigned y, unsigned z) {
    kernel = entry, parameter = argument, gridDim = {grid_x, grid_y, grid_z}, blockDim = {x, y, z};
    const unsigned block_size = x * y * z;
    for (size_t block = 0; block < size_t(grid_x) * grid_y * grid_z; ++block) {
        blockIdx = nth(block, gridDim);
        for (unsigned t = 0; t < block_size; ++t) {
            if (!threads[t].uc_link) getcontext(&threads[t]);
            threads[t].uc_stack = {stacks[t], 0, sizeof(stacks[t])};
            threads[t].uc_link = &scheduler;
            makecontext(&threads[t], run_thread, 0);
            finished[t] = false;
        }
        for (unsigned running = block_size; running;)
            for (current = 0; current < block_size; ++current) {
                if (finished[current]) continue;
                threadIdx = nth(current, blockDim);
                swapcontext(&scheduler, &threads[current]);
                running -= finished[current];
            }
    }
}

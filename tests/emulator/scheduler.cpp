// Runs a grid one block at a time. Each thread is a coroutine, and a barrier passes control to the next.
#include <ucontext.h>

struct Index { unsigned x; };
extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
unsigned exchanged[1024];
}

static ucontext_t scheduler, threads[1024];
static char stacks[1024][1 << 16];
static bool finished[1024];
static void (*kernel)(const void*);
static const void* parameter;

static void run_thread() {
    kernel(parameter);
    finished[threadIdx.x] = true;
}

extern "C" void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

extern "C" void run_grid(void (*entry)(const void*), const void* argument, unsigned blocks, unsigned block_size) {
    kernel = entry, parameter = argument, gridDim.x = blocks, blockDim.x = block_size;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        for (unsigned t = 0; t < block_size; ++t) {
            if (!threads[t].uc_link) getcontext(&threads[t]);
            threads[t].uc_stack = {stacks[t], 0, sizeof(stacks[t])};
            threads[t].uc_link = &scheduler;
            makecontext(&threads[t], run_thread, 0);
            finished[t] = false;
        }
        for (unsigned running = block_size; running;)
            for (threadIdx.x = 0; threadIdx.x < block_size; ++threadIdx.x) {
                if (finished[threadIdx.x]) continue;
                swapcontext(&scheduler, &threads[threadIdx.x]);
                running -= finished[threadIdx.x];
            }
    }
}

// Runs a grid one block at a time. Each thread is a coroutine, and a barrier passes control to the next.
// Coroutines switch by _setjmp and _longjmp, as swapcontext makes a system call each time.
#undef _FORTIFY_SOURCE  // it would refuse a jump to another stack
#include <setjmp.h>
#include <ucontext.h>

struct Index { unsigned x, y, z; };
extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
unsigned exchanged[1024];
alignas(16) char dynamic_shared_memory[227 * 1024];
}

static jmp_buf scheduler, threads[1024];
static char stacks[1024][1 << 16];
static bool started[1024], finished[1024];
static unsigned current;
static void (*kernel)(const void*);
static const void* parameter;

static Index nth(size_t count, Index extent) {
    return {unsigned(count % extent.x), unsigned(count / extent.x % extent.y), unsigned(count / extent.x / extent.y)};
}

extern "C" void __syncthreads() {
    if (!_setjmp(threads[current])) _longjmp(scheduler, 1);
}

// A coroutine serves the same thread of every block.
static void run_threads() {
    for (;;) {
        kernel(parameter);
        finished[current] = true;
        __syncthreads();
    }
}

static void resume_current() {
    if (_setjmp(scheduler)) return;
    if (started[current]) _longjmp(threads[current], 1);
    started[current] = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[current], 0, sizeof(stacks[current])};
    makecontext(&context, run_threads, 0);
    setcontext(&context);
}

extern "C" void run_grid(void (*entry)(const void*), const void* argument, unsigned grid_x, unsigned grid_y,
                         unsigned grid_z, unsigned x, unsigned y, unsigned z) {
    kernel = entry, parameter = argument, gridDim = {grid_x, grid_y, grid_z}, blockDim = {x, y, z};
    const unsigned block_size = x * y * z;
    for (size_t block = 0; block < size_t(grid_x) * grid_y * grid_z; ++block) {
        blockIdx = nth(block, gridDim);
        for (unsigned t = 0; t < block_size; ++t) finished[t] = false;
        for (unsigned running = block_size; running;)
            for (current = 0; current < block_size; ++current) {
                if (finished[current]) continue;
                threadIdx = nth(current, blockDim);
                resume_current();
                running -= finished[current];
            }
    }
}

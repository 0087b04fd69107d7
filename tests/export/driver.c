/* Runs kernels on request, so that one test harness serves this processor and an emulated one.
 * A request is a header and a block of memory. The reply is that memory, after the call. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef SANITIZED
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

typedef void kernel(char **operands, int64_t *row_strides, int64_t *strides, size_t rows, size_t cols);
extern kernel *const kernels[];

enum { MOST = 16 }; /* operands */
static char scratch[1 << 22];

int main(void) {
    struct { int64_t kernel, rows, cols, bytes, offsets[MOST], sizes[MOST], row_strides[MOST], strides[MOST]; } request;
    while (fread(&request, sizeof request, 1, stdin)) {
        char *memory = malloc(request.bytes), *operands[MOST];
        if (!fread(memory, request.bytes, 1, stdin)) return 1;
        /* The word after the last operand is the address of scratch memory. */
        for (int i = 0; i < MOST; i++) operands[i] = request.offsets[i] < 0 ? scratch : memory + request.offsets[i];
        /* AddressSanitizer lets a kernel touch its operands, and not one byte beside them. */
        ASAN_POISON_MEMORY_REGION(memory, request.bytes);
        for (int i = 0; i < MOST; i++) ASAN_UNPOISON_MEMORY_REGION(operands[i], request.sizes[i]);
        kernels[request.kernel](operands, request.row_strides, request.strides, request.rows, request.cols);
        ASAN_UNPOISON_MEMORY_REGION(memory, request.bytes);
        fwrite(memory, request.bytes, 1, stdout);
        fflush(stdout);
        free(memory);
    }
    return 0;
}

/* Runs kernels on request, so that one test harness serves this processor and an emulated one.
 * A request is a header and a block of memory. The reply is that memory, after the call. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef void kernel(char **operands, int64_t *row_strides, int64_t *strides, size_t rows, size_t cols);
extern kernel *const kernels[];

static char scratch[1 << 22];

int main(void) {
    struct { int64_t kernel, rows, cols, bytes, offsets[8], row_strides[8], strides[8]; } request;
    while (fread(&request, sizeof request, 1, stdin)) {
        char *memory = malloc(request.bytes), *operands[8];
        if (!fread(memory, request.bytes, 1, stdin)) return 1;
        /* The word after the last operand is the address of scratch memory. */
        for (int i = 0; i < 8; i++) operands[i] = request.offsets[i] < 0 ? scratch : memory + request.offsets[i];
        kernels[request.kernel](operands, request.row_strides, request.strides, request.rows, request.cols);
        fwrite(memory, request.bytes, 1, stdout);
        fflush(stdout);
        free(memory);
    }
    return 0;
}

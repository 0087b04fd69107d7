/* The loops that a programmer would write on libm, for benchmarks/exported_c.py. at[] holds x, y and a second input. */
#include <math.h>
#include <stdlib.h>

#define KERNEL(name) void textbook_##name(float **at, void *unused, void *spare, size_t rows, size_t cols)
#define EACH_ROW                        \
    const float *x = at[0], *w = at[2]; \
    float *y = at[1];                   \
    for (size_t row = 0; row < rows; row++, x += cols, y += cols)
#define ELEMENTWISE(name, formula)                 \
    KERNEL(name) {                                 \
        const float *x = at[0], *up = at[2];       \
        float *y = at[1];                          \
        for (size_t i = 0; i < rows * cols; i++) { \
            const float v = x[i];                  \
            y[i] = formula;                        \
        }                                          \
    }
#define GELU (0.5f * v * (1.0f + erff(v * 0.70710678f)))
#define GELU_TANH (0.5f * v * (1.0f + tanhf(0.79788456f * (v + 0.044715f * v * v * v))))

ELEMENTWISE(relu, v > 0.0f ? v : 0.0f)
ELEMENTWISE(exponential, expf(v))
ELEMENTWISE(sigmoid, 1.0f / (1.0f + expf(-v)))
ELEMENTWISE(silu, v / (1.0f + expf(-v)))
ELEMENTWISE(tanh, tanhf(v))
ELEMENTWISE(elu, v > 0.0f ? v : expf(v) - 1.0f)
ELEMENTWISE(gelu, GELU)
ELEMENTWISE(gelu_tanh, GELU_TANH)
ELEMENTWISE(softplus, log1pf(expf(v)))
ELEMENTWISE(mish, v * tanhf(log1pf(expf(v))))
ELEMENTWISE(swiglu, v / (1.0f + expf(-v)) * up[i])
ELEMENTWISE(geglu, GELU * up[i])
ELEMENTWISE(geglu_tanh, GELU_TANH * up[i])

static inline float largest(const float *x, size_t cols) {
    float peak = x[0];
    for (size_t i = 1; i < cols; i++) peak = x[i] > peak ? x[i] : peak;
    return peak;
}

static inline void softmax(const float *x, float *y, size_t cols) {
    const float peak = largest(x, cols);
    float sum = 0.0f;
    for (size_t i = 0; i < cols; i++) sum += y[i] = expf(x[i] - peak);
    for (size_t i = 0; i < cols; i++) y[i] /= sum;
}

KERNEL(softmax) { EACH_ROW softmax(x, y, cols); }

KERNEL(log_softmax) {
    EACH_ROW {
        const float peak = largest(x, cols);
        float sum = 0.0f;
        for (size_t i = 0; i < cols; i++) sum += expf(x[i] - peak);
        const float shift = peak + logf(sum);
        for (size_t i = 0; i < cols; i++) y[i] = x[i] - shift;
    }
}

KERNEL(rms_norm) {
    EACH_ROW {
        float squares = 0.0f;
        for (size_t i = 0; i < cols; i++) squares += x[i] * x[i];
        const float gain = 1.0f / sqrtf(squares / cols + 1e-6f);
        for (size_t i = 0; i < cols; i++) y[i] = x[i] * gain * w[i];
    }
}

KERNEL(layer_norm) {
    EACH_ROW {
        float mean = 0.0f, squares = 0.0f;
        for (size_t i = 0; i < cols; i++) mean += x[i];
        mean /= cols;
        for (size_t i = 0; i < cols; i++) squares += (x[i] - mean) * (x[i] - mean);
        const float gain = 1.0f / sqrtf(squares / cols + 1e-5f);
        for (size_t i = 0; i < cols; i++) y[i] = (x[i] - mean) * gain * w[i];
    }
}

static int descending(const void *a, const void *b) {
    const float first = *(const float *)a, second = *(const float *)b;
    return (first < second) - (first > second);
}

/* Only the entries that could be in the nucleus are sorted. */
KERNEL(top_p) {
    static float sorted[32000];
    EACH_ROW {
        softmax(x, y, cols);
        size_t count = 0, kept = 0;
        for (size_t i = 0; i < cols; i++)
            if (y[i] >= 0.1f / cols) sorted[count++] = y[i];
        qsort(sorted, count, sizeof *sorted, descending);
        float mass = 0.0f;
        while (kept < count && mass < 0.9f) mass += sorted[kept++];
        for (size_t i = 0; i < cols; i++) y[i] = y[i] >= sorted[kept - 1] ? y[i] / mass : 0.0f;
    }
}

/* The draw at 0.5. The probabilities go in y, and the indices in at[2]. */
KERNEL(sample) {
    long long *drawn = (long long *)at[2];
    EACH_ROW {
        softmax(x, y, cols);
        size_t i = 0;
        for (float mass = y[0]; mass <= 0.5f && i + 1 < cols; mass += y[i]) i++;
        drawn[row] = (long long)i;
    }
}

/* Generate text from a small Llama, with nonlin's header for the norm, the gate, softmax and the draw, and no libm.
 *
 *     nonlin export rms_norm swiglu softmax sample --no-derivatives -o activations.h \
 *         -a weight=column,eps=scalar,softmax.scale=scalar,temperature=scalar,top_p=scalar,uniform=scalar
 *     cc -O2 llama.c -o llama
 *     python prepare.py weights smollm2.bin
 *     python prepare.py prompt "Why is the sky blue?" | ./llama smollm2.bin [COUNT [TEMPERATURE [TOP_P [SEED]]]]
 *
 * It reads the prompt's token numbers. The text goes to standard output, and the new tokens' numbers to standard error.
 */
#include <stdio.h>
#include <stdlib.h>

#include "activations.h"

typedef struct {
    float *attention_norm, *query, *key, *value, *output, *mlp_norm, *gate, *up, *down;
    float *keys, *values; /* of every position so far */
} Layer;

/* These are in the order of the file, as prepare.py writes it. */
static size_t width, hidden, depth, heads, key_heads, head_size, vocabulary, context, end_token, is_tied;
static float *constants, *cosines, *sines, *embedding, *final_norm, *unembedding;
static Layer *layers;
static uint32_t *offsets; /* of each token's bytes in `pieces` */
static char *pieces;

static float *x, *normed, *query, *mixed, *scores, *gate, *up, *logits;

static void require(int holds, const char *problem) {
    if (!holds) fprintf(stderr, "llama: %s\n", problem), exit(1);
}

/* Allocate an array, and fill it from the file if there is one. */
static void *array(size_t count, size_t size, FILE *file) {
    void *memory = calloc(count, size);
    require(memory != NULL, "out of memory");
    require(!file || fread(memory, size, count, file) == count, "the model's file is cut short");
    return memory;
}

static float *floats(size_t count, FILE *file) { return array(count, sizeof(float), file); }

static void load(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file != NULL, "cannot open the model's file");
    size_t *sizes[] = {&width,     &hidden,     &depth,   &heads,     &key_heads,
                       &head_size, &vocabulary, &context, &end_token, &is_tied};
    const uint32_t *header = array(11, sizeof *header, file);
    require(header[0] == 0x6C6C6E6C, "this file was not written by prepare.py");
    for (size_t i = 0; i < 10; i++) *sizes[i] = header[i + 1];

    const size_t queries = heads * head_size, keys = key_heads * head_size;
    constants = floats(2, file);
    cosines = floats(context * head_size / 2, file), sines = floats(context * head_size / 2, file);
    embedding = floats(vocabulary * width, file);
    layers = array(depth, sizeof *layers, NULL);
    for (Layer *layer = layers; layer < layers + depth; layer++) {
        layer->attention_norm = floats(width, file), layer->query = floats(queries * width, file);
        layer->key = floats(keys * width, file), layer->value = floats(keys * width, file);
        layer->output = floats(width * queries, file), layer->mlp_norm = floats(width, file);
        layer->gate = floats(hidden * width, file), layer->up = floats(hidden * width, file);
        layer->down = floats(width * hidden, file);
        layer->keys = floats(context * keys, NULL), layer->values = floats(context * keys, NULL);
    }
    final_norm = floats(width, file);
    unembedding = is_tied ? embedding : floats(vocabulary * width, file);
    offsets = array(vocabulary + 1, sizeof *offsets, file);
    pieces = array(offsets[vocabulary], 1, file);
    fclose(file);

    x = floats(width, NULL), normed = floats(width, NULL), query = floats(queries, NULL), mixed = floats(queries, NULL);
    scores = floats(heads * context, NULL), gate = floats(hidden, NULL), up = floats(hidden, NULL);
    logits = floats(vocabulary, NULL);
}

/* Four sums at once, so that one addition need not wait for the last. */
static float dot(const float *a, const float *b, size_t n) {
    float sums[4] = {0};
    size_t i = 0;
    for (; i + 4 <= n; i += 4)
        for (size_t lane = 0; lane < 4; lane++) sums[lane] += a[i + lane] * b[i + lane];
    for (; i < n; i++) sums[0] += a[i] * b[i];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

static void multiply(const float *matrix, const float *in, float *out, size_t rows, size_t cols) {
    for (size_t row = 0; row < rows; row++) out[row] = dot(matrix + row * cols, in, cols);
}

static void add_to_residual(const float *matrix, const float *in, size_t cols) {
    for (size_t row = 0; row < width; row++) x[row] += dot(matrix + row * cols, in, cols);
}

/* Rotary positions: each entry of a head's first half turns with its partner in the second. */
static void rotate(float *head, size_t count, size_t position) {
    const size_t half = head_size / 2;
    for (; count > 0; count--, head += head_size)
        for (size_t i = 0; i < half; i++) {
            const float c = cosines[position * half + i], s = sines[position * half + i], first = head[i];
            head[i] = first * c - head[half + i] * s;
            head[half + i] = first * s + head[half + i] * c;
        }
}

static void run_layer(const Layer *layer, size_t position) {
    const size_t keys = key_heads * head_size, seen = position + 1, group = heads / key_heads;
    const float eps = constants[0], scale = constants[1];

    nl_rms_norm(x, layer->attention_norm, eps, normed, 1, width);
    multiply(layer->query, normed, query, heads * head_size, width);
    multiply(layer->key, normed, layer->keys + position * keys, keys, width);
    multiply(layer->value, normed, layer->values + position * keys, keys, width);
    rotate(query, heads, position);
    rotate(layer->keys + position * keys, key_heads, position);
    for (size_t h = 0; h < heads; h++)
        for (size_t t = 0; t < seen; t++)
            scores[h * seen + t] =
                dot(query + h * head_size, layer->keys + t * keys + h / group * head_size, head_size);
    nl_softmax(scores, scale, scores, heads, seen);
    for (size_t h = 0; h < heads; h++)
        for (size_t i = 0; i < head_size; i++) {
            float sum = 0;
            for (size_t t = 0; t < seen; t++)
                sum += scores[h * seen + t] * layer->values[t * keys + h / group * head_size + i];
            mixed[h * head_size + i] = sum;
        }
    add_to_residual(layer->output, mixed, heads * head_size);

    nl_rms_norm(x, layer->mlp_norm, eps, normed, 1, width);
    multiply(layer->gate, normed, gate, hidden, width);
    multiply(layer->up, normed, up, hidden, width);
    nl_swiglu_array(gate, up, gate, hidden);
    add_to_residual(layer->down, gate, hidden);
}

static void feed(size_t token, size_t position) {
    require(token < vocabulary, "a token is not in the vocabulary");
    require(position < context, "the text is longer than the model's context");
    for (size_t i = 0; i < width; i++) x[i] = embedding[token * width + i];
    for (size_t layer = 0; layer < depth; layer++) run_layer(layers + layer, position);
}

int main(int argc, char **argv) {
    require(argc > 1, "usage: llama MODEL [COUNT [TEMPERATURE [TOP_P [SEED]]]] < TOKENS");
    load(argv[1]);
    const long count = argc > 2 ? atol(argv[2]) : 64;
    const float temperature = argc > 3 ? (float)atof(argv[3]) : 0, top_p = argc > 4 ? (float)atof(argv[4]) : 1;
    uint64_t random = argc > 5 ? (uint64_t)atol(argv[5]) : 0;

    size_t position = 0, token;
    while (scanf("%zu", &token) == 1) feed(token, position++);
    require(position > 0, "give the prompt's token numbers on standard input");
    for (long made = 0; made < count; made++) {
        nl_rms_norm(x, final_norm, constants[0], normed, 1, width);
        multiply(unembedding, normed, logits, vocabulary, width);
        random = random * 6364136223846793005u + 1442695040888963407u;
        int64_t drawn;
        nl_sample(logits, temperature, top_p, (float)(random >> 40) / 16777216, &drawn, 1, vocabulary);
        require(drawn >= 0, "nothing to draw: TEMPERATURE must be at least 0, and TOP_P above 0 and at most 1");
        token = (size_t)drawn;
        fprintf(stderr, "%s%zu", made ? " " : "", token);
        if (token == end_token) break;
        fwrite(pieces + offsets[token], 1, offsets[token + 1] - offsets[token], stdout);
        if (made + 1 < count) feed(token, position++);
    }
    fprintf(stderr, "\n");
    printf("\n");
    return 0;
}

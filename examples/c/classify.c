/* The end of a small classifier: GELU in place, then softmax.
 *
 *     nonlin export gelu softmax -o activations.h
 *     cc -O3 -march=native classify.c -o classify && ./classify
 */
#include <stdio.h>

#include "activations.h"

int main(void) {
    float scores[4] = {-6.0f, -0.5f, 1.0f, 3.0f};

    printf("gelu(-6) = %g, with a slope of %g\n", (double)nl_gelu(-6.0f), (double)nl_gelu_derivative(-6.0f));

    nl_gelu_array(scores, scores, 4);
    nl_softmax(scores, scores, 1, 4);
    for (int i = 0; i < 4; i++) printf("class %d: %.4f\n", i, (double)scores[i]);
    return 0;
}

/* The kernel without Python. Reads (format, count, size in bytes, the bytes) until the input ends, and
 * writes a row for each. */
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"

int main(void) {
    const struct variant *variants[MAX_VARIANTS];
    supported_variants(variants);
    for (uint64_t head[3]; fread(head, sizeof head, 1, stdin);) {
        struct row row;
        char *data = malloc(head[2] + 1);
        struct tensor tensor = {.data = data, .count = head[1], .format = head[0], .result = &row};
        if (!data || fread(data, 1, head[2], stdin) != head[2] || measure_tensors(&tensor, 1, variants[0], 2))
            return 1;
        fwrite(&row, sizeof row, 1, stdout);
        free(data);
    }
    return 0;
}

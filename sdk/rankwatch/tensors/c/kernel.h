/* The CPU kernel. It knows nothing of Python or of any framework: only addresses, shapes and formats. */
#ifndef RANKWATCH_KERNEL_H
#define RANKWATCH_KERNEL_H

#include <stddef.h>
#include <stdint.h>

/* The first three have vector code. The order is that of `format_names`. */
enum format {
    FLOAT32, BFLOAT16, FLOAT16, FLOAT64, FLOAT8_E4M3FN, FLOAT8_E5M2, BOOL,
    INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FORMAT_COUNT
};
extern const char *const format_names[FORMAT_COUNT];
extern const size_t format_bytes[FORMAT_COUNT];

/* The layout of STATS in schema/tensors.py. */
struct row {
    uint64_t count;
    double min, max, mean, norm;
    uint64_t nans, infs, zeros, fingerprint[4];
};

struct axis {
    int64_t size, stride_bytes;
};

#define MAX_AXES 64

struct tensor {
    const char *data;
    uint64_t count;
    enum format format;
    int axis_count; /* 0 for a contiguous tensor */
    struct axis *axes;
    struct row *result;
};

/* What is added up over a run of elements. min, max, sum and squares leave out what is not finite. */
struct sums {
    uint64_t count, nans, infs, zeros, fingerprint[4];
    double min, max, sum, squares;
};

struct variant {
    const char *name;
    size_t vector_bytes;
    /* Sets `sums` from `vectors` whole vectors. */
    void (*scan)(const char *data, size_t vectors, enum format format, struct sums *sums);
};

/* Fills `found` with the variants that this CPU can run, fastest first, and returns their number. */
#define MAX_VARIANTS 3
int supported_variants(const struct variant *found[MAX_VARIANTS]);

/* Writes each tensor's result. It is the same for any number of threads. Returns -1 when out of memory. */
int measure_tensors(const struct tensor *tensors, size_t count, const struct variant *variant, int threads);

#endif

/* Cuts tensors into tasks, runs them on some threads, and joins their rows in a fixed order. */
#include "kernel.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernel takes the low half of an element as its first word"
#endif

#define INLINE static inline __attribute__((always_inline))

#define TASK_ELEMENTS (1 << 18)
#define GATHER_BYTES 16384
/* Starting a thread takes about as long as reading 1 MB. */
#define BYTES_PER_THREAD (4 << 20)
#define MAX_THREADS 64

const char *const format_names[FORMAT_COUNT] = {
    "float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2", "bool",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
};
const size_t format_bytes[FORMAT_COUNT] = {4, 2, 2, 8, 1, 1, 1, 1, 2, 4, 8, 1, 2, 4, 8};

extern const struct variant avx512_variant, avx2_variant, portable_variant;

#ifdef __x86_64__
#include <xmmintrin.h>

/* The job may flush subnormals to zero or trap on NaN. Neither may touch us, nor our flags the job. */
typedef unsigned float_mode;
static void enter_default_mode(float_mode *saved) { *saved = _mm_getcsr(), _mm_setcsr(0x1f80); }
static void restore_mode(const float_mode *saved) { _mm_setcsr(*saved); }
#else
#include <fenv.h>

typedef fenv_t float_mode;
static void enter_default_mode(float_mode *saved) { fegetenv(saved), fesetenv(FE_DFL_ENV); }
static void restore_mode(const float_mode *saved) { fesetenv(saved); }
#endif

int supported_variants(const struct variant *found[MAX_VARIANTS]) {
    int count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        found[count++] = &avx512_variant;
    /* F16C came before AVX2, and older compilers cannot ask for it. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found[count++] = &avx2_variant;
#endif
    found[count++] = &portable_variant;
    return count;
}

/* One element at a time: the formats without vector code, and the ends of those with it. */

INLINE double float32_value(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE double float16_value(uint32_t bits) {
    uint32_t sign = (bits & 0x8000) << 16, magnitude = bits & 0x7fff;
    if (magnitude >= 0x7c00) return float32_value(sign | 0x7f800000 | magnitude << 13);
    return float32_value(sign | magnitude << 13) * 0x1p112;
}

INLINE double value_of(uint64_t bits, enum format format) {
    double value;
    switch (format) {
    case FLOAT32: return float32_value(bits);
    case BFLOAT16: return float32_value(bits << 16);
    case FLOAT16: return float16_value(bits);
    case FLOAT64: return memcpy(&value, &bits, sizeof value), value;
    case FLOAT8_E5M2: return float16_value(bits << 8);
    case FLOAT8_E4M3FN:
        return (bits & 0x7f) == 0x7f ? NAN : float32_value((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120;
    case BOOL: return bits != 0;
    case INT8: return (int8_t)bits;
    case INT16: return (int16_t)bits;
    case INT32: return (int32_t)bits;
    case INT64: return (int64_t)bits;
    default: return bits;
    }
}

INLINE void add_word(struct sums *sums, uint64_t position, uint64_t word) {
    sums->fingerprint[0] += word;
    sums->fingerprint[1] += position * word;
    sums->fingerprint[2] += position * position * word;
    sums->fingerprint[3] ^= word;
}

INLINE void add_elements_of(struct sums *to, const char *data, size_t count, enum format format, double factor) {
    const size_t bytes = format_bytes[format];
    struct sums sums = *to;
    for (size_t i = 0; i < count; i++, sums.count++) {
        uint64_t bits = 0;
        memcpy(&bits, data + i * bytes, bytes);
        if (bytes == 8) {
            add_word(&sums, 2 * sums.count, bits & 0xffffffff);
            add_word(&sums, 2 * sums.count + 1, bits >> 32);
        } else {
            add_word(&sums, sums.count, bits);
        }
        double value = value_of(bits, format);
        if (!isfinite(value)) {
            sums.nans += value != value;
            sums.infs += value == value;
            continue;
        }
        sums.zeros += value == 0;
        sums.min = value < sums.min ? value : sums.min;
        sums.max = value > sums.max ? value : sums.max;
        value *= factor;
        sums.sum += value;
        sums.squares += value * value;
    }
    *to = sums;
}

static void add_elements(struct sums *to, const char *data, size_t count, enum format format, double factor) {
    switch (format) {
#define CASE(format) case format: add_elements_of(to, data, count, format, factor); break;
    CASE(FLOAT32) CASE(BFLOAT16) CASE(FLOAT16) CASE(FLOAT64) CASE(FLOAT8_E4M3FN) CASE(FLOAT8_E5M2) CASE(BOOL)
    CASE(INT8) CASE(INT16) CASE(INT32) CASE(INT64) CASE(UINT8) CASE(UINT16) CASE(UINT32) CASE(UINT64)
    case FORMAT_COUNT: break;
    }
}

/* Adds the fingerprint of a run whose first word is at `start`. */
static void add_fingerprint(uint64_t to[4], const uint64_t run[4], uint64_t start) {
    to[0] += run[0];
    to[1] += run[1] + start * run[0];
    to[2] += run[2] + start * (2 * run[1] + start * run[0]);
    to[3] ^= run[3];
}

struct task {
    const struct tensor *tensor;
    uint64_t start, count;
    struct row row;
};

struct work {
    struct task *tasks;
    size_t task_count;
    const struct variant *variant;
    atomic_size_t next;
};

static void add_run(struct sums *to, const char *data, size_t count, enum format format,
                    const struct variant *variant, double factor) {
    size_t vectors = format <= FLOAT16 ? count * format_bytes[format] / variant->vector_bytes : 0;
    if (vectors) {
        struct sums run;
        variant->scan(data, vectors, format, &run);
        add_fingerprint(to->fingerprint, run.fingerprint, to->count);
        to->count += run.count, to->nans += run.nans, to->infs += run.infs, to->zeros += run.zeros;
        to->min = fmin(to->min, run.min), to->max = fmax(to->max, run.max);
        to->sum += run.sum, to->squares += run.squares;
        data += vectors * variant->vector_bytes;
        count -= run.count;
    }
    add_elements(to, data, count, format, factor);
}

INLINE void copy_strided(char *to, const char *from, size_t count, int64_t stride, size_t bytes) {
    for (size_t i = 0; i < count; i++, from += stride) memcpy(to + i * bytes, from, bytes);
}

/* Copies `count` elements from the flat index `start` on, in logical order. */
static void gather(char *to, const struct tensor *tensor, uint64_t start, size_t count) {
    const size_t bytes = format_bytes[tensor->format];
    const struct axis *axes = tensor->axes;
    const int last = tensor->axis_count - 1;
    const int64_t stride = axes[last].stride_bytes;
    const char *from = tensor->data;
    int64_t index[MAX_AXES];
    for (int axis = last; axis >= 0; start /= axes[axis--].size) {
        index[axis] = start % axes[axis].size;
        from += index[axis] * axes[axis].stride_bytes;
    }
    while (count) {
        size_t left = axes[last].size - index[last], taken = left < count ? left : count;
        if (stride == (int64_t)bytes) memcpy(to, from, taken * bytes);
        else if (bytes == 4) copy_strided(to, from, taken, stride, 4);
        else if (bytes == 2) copy_strided(to, from, taken, stride, 2);
        else if (bytes == 8) copy_strided(to, from, taken, stride, 8);
        else copy_strided(to, from, taken, stride, 1);
        to += taken * bytes;
        count -= taken;
        from += (int64_t)taken * stride;
        index[last] += taken;
        for (int axis = last; axis > 0 && index[axis] == axes[axis].size; axis--) {
            from += axes[axis - 1].stride_bytes - axes[axis].size * axes[axis].stride_bytes;
            index[axis] = 0;
            index[axis - 1]++;
        }
    }
}

static struct sums sum_task(const struct task *task, const struct variant *variant, double factor) {
    const struct tensor *tensor = task->tensor;
    const size_t bytes = format_bytes[tensor->format];
    struct sums sums = {.min = INFINITY, .max = -INFINITY};
    if (!tensor->axis_count)
        add_run(&sums, tensor->data + task->start * bytes, task->count, tensor->format, variant, factor);
    while (sums.count < task->count) {
        _Alignas(64) char buffer[GATHER_BYTES];
        size_t left = task->count - sums.count, taken = left < GATHER_BYTES / bytes ? left : GATHER_BYTES / bytes;
        gather(buffer, tensor, task->start + sums.count, taken);
        add_run(&sums, buffer, taken, tensor->format, variant, factor);
    }
    return sums;
}

static uint64_t finite_count(const struct row *row) { return row->count - row->nans - row->infs; }

static void run_task(struct task *task, const struct variant *variant) {
    struct sums sums = sum_task(task, variant, 1);
    double largest = fmax(-sums.min, sums.max), factor = 1;
    /* Only float64 reaches values whose squares overflow or vanish. */
    if (largest > 0x1p400 || (largest > 0 && largest < 0x1p-400)) {
        factor = largest > 1 ? 0x1p-600 : 0x1p600;
        sums = sum_task(task, variant, factor);
    }
    struct row *row = &task->row;
    *row = (struct row){sums.count, sums.min, sums.max, 0, sqrt(sums.squares) / factor,
                        sums.nans, sums.infs, sums.zeros, {0}};
    if (finite_count(row)) row->mean = sums.sum / finite_count(row) / factor;
    add_fingerprint(row->fingerprint, sums.fingerprint,
                    task->start * (format_bytes[task->tensor->format] == 8 ? 2 : 1));
}

static void *run_tasks(void *argument) {
    struct work *work = argument;
    for (size_t next; (next = atomic_fetch_add(&work->next, 1)) < work->task_count;)
        run_task(&work->tasks[next], work->variant);
    return NULL;
}

/* The threads end with the call, so a fork finds no pool and no lock of ours. They inherit the float mode. */
static void run_on_threads(struct work *work, size_t threads) {
    pthread_t helpers[MAX_THREADS];
    size_t started = 0;
    if (threads > 1) {
        /* The job's signals must go to the job's threads. */
        sigset_t all, saved;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &saved);
        while (started < threads - 1 && !pthread_create(&helpers[started], NULL, run_tasks, work)) started++;
        pthread_sigmask(SIG_SETMASK, &saved, NULL);
    }
    run_tasks(work);
    while (started) pthread_join(helpers[--started], NULL);
}

static struct row join(const struct task *tasks, size_t count) {
    struct row whole = {.min = INFINITY, .max = -INFINITY};
    for (size_t i = 0; i < count; i++) {
        const struct row *part = &tasks[i].row;
        whole.count += part->count, whole.nans += part->nans, whole.infs += part->infs;
        whole.zeros += part->zeros;
        whole.min = fmin(whole.min, part->min), whole.max = fmax(whole.max, part->max);
        whole.norm = i ? hypot(whole.norm, part->norm) : part->norm;
        add_fingerprint(whole.fingerprint, part->fingerprint, 0);
    }
    if (!finite_count(&whole)) {
        whole.min = whole.max = whole.mean = NAN;
        return whole;
    }
    for (size_t i = 0; i < count; i++)
        whole.mean += tasks[i].row.mean * ((double)finite_count(&tasks[i].row) / finite_count(&whole));
    whole.mean = fmin(fmax(whole.mean, whole.min), whole.max);
    return whole;
}

static size_t tasks_of(const struct tensor *tensor) { return (tensor->count + TASK_ELEMENTS - 1) / TASK_ELEMENTS; }

int measure_tensors(const struct tensor *tensors, size_t count, const struct variant *variant, int threads) {
    struct work work = {.variant = variant};
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        work.task_count += tasks_of(&tensors[i]);
        bytes += tensors[i].count * format_bytes[tensors[i].format];
    }
    struct task *task = work.tasks = malloc((work.task_count + 1) * sizeof *task);
    if (!task) return -1;
    for (size_t i = 0; i < count; i++) {
        for (uint64_t start = 0; start < tensors[i].count; start += TASK_ELEMENTS, task++) {
            uint64_t left = tensors[i].count - start;
            task->tensor = &tensors[i];
            task->start = start;
            task->count = left < TASK_ELEMENTS ? left : TASK_ELEMENTS;
        }
    }

    size_t useful = bytes / BYTES_PER_THREAD, allowed = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads;
    float_mode mode;
    enter_default_mode(&mode);
    run_on_threads(&work, useful < allowed ? useful : allowed);
    task = work.tasks;
    for (size_t i = 0; i < count; task += tasks_of(&tensors[i++]))
        *tensors[i].result = join(task, tasks_of(&tensors[i]));
    restore_mode(&mode);
    free(work.tasks);
    return 0;
}

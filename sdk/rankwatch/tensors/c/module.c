/* The Python face of the kernel, on the stable ABI. The caller vouches for the memory that it names. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "torch_tensors.h"

/* Taking the GIL back can cost a whole switch interval, which is far more than a small read. */
#define ELEMENTS_WORTH_RELEASING_THE_GIL 65536

static const struct variant *variants[MAX_VARIANTS];
static int variant_count;

static int parse_axes(PyObject *shape, PyObject *strides, struct tensor *tensor) {
    Py_ssize_t count = PyTuple_Size(shape);
    if (count < 0 || count > MAX_AXES || count != PyTuple_Size(strides)) {
        PyErr_SetString(PyExc_ValueError, "expected a shape and strides of equal length, with at most 64 axes");
        return -1;
    }
    struct axis *axes = tensor->axes = malloc((count + 1) * sizeof *axes);
    if (!axes) return PyErr_NoMemory(), -1;
    for (Py_ssize_t i = 0; i < count; i++) {
        struct axis axis = {PyLong_AsLongLong(PyTuple_GetItem(shape, i)),
                            PyLong_AsLongLong(PyTuple_GetItem(strides, i))};
        struct axis *outer = tensor->axis_count ? &axes[tensor->axis_count - 1] : NULL;
        /* Fewer and longer axes gather faster. */
        if (outer && outer->stride_bytes == axis.size * axis.stride_bytes)
            *outer = (struct axis){outer->size * axis.size, axis.stride_bytes};
        else if (axis.size != 1)
            axes[tensor->axis_count++] = axis;
    }
    return PyErr_Occurred() ? -1 : 0;
}

static int parse_tensor(PyObject *item, struct tensor *tensor) {
    Py_ssize_t fields = PyTuple_Size(item);
    if (fields != 3 && fields != 5) {
        PyErr_SetString(PyExc_TypeError, "expected (address, count, format) or (..., shape, strides)");
        return -1;
    }
    tensor->data = PyLong_AsVoidPtr(PyTuple_GetItem(item, 0));
    tensor->count = PyLong_AsSize_t(PyTuple_GetItem(item, 1));
    size_t format = PyLong_AsSize_t(PyTuple_GetItem(item, 2));
    if (PyErr_Occurred()) return -1;
    if (format >= FORMAT_COUNT || (tensor->count && !tensor->data)) {
        PyErr_SetString(PyExc_ValueError, "unknown format or null address");
        return -1;
    }
    tensor->format = format;
    return fields == 5 ? parse_axes(PyTuple_GetItem(item, 3), PyTuple_GetItem(item, 4), tensor) : 0;
}

static int run_kernel(struct tensor *tensors, size_t count, int variant, int threads) {
    uint64_t elements = 0;
    for (size_t i = 0; i < count; i++) elements += tensors[i].count;
    PyThreadState *state = elements >= ELEMENTS_WORTH_RELEASING_THE_GIL ? PyEval_SaveThread() : NULL;
    int failed = measure_tensors(tensors, count, variants[variant], threads);
    if (state) PyEval_RestoreThread(state);
    if (failed) PyErr_NoMemory();
    return failed;
}

static int fill_rows(PyObject *items, struct tensor *tensors, struct row *rows, int variant, int threads) {
    size_t count = 0;
    for (Py_ssize_t i = 0; i < PyList_Size(items); i++) {
        PyObject *item = PyList_GetItem(items, i);
        if (item == Py_None) continue;
        if (parse_tensor(item, &tensors[count])) return -1;
        tensors[count++].result = &rows[i];
    }
    return run_kernel(tensors, count, variant, threads);
}

static PyObject *measure(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *items, *rows;
    int variant, threads;
    if (!PyArg_ParseTuple(arguments, "O!O!ii", &PyList_Type, &items, &PyByteArray_Type, &rows, &variant, &threads))
        return NULL;
    if (variant < 0 || variant >= variant_count) return PyErr_Format(PyExc_ValueError, "no variant %d", variant);
    Py_ssize_t count = PyList_Size(items);
    if ((size_t)PyByteArray_Size(rows) != count * sizeof(struct row))
        return PyErr_Format(PyExc_ValueError, "expected a row for each tensor");

    struct tensor *tensors = calloc(count + 1, sizeof *tensors);
    if (!tensors) return PyErr_NoMemory();
    int failed = fill_rows(items, tensors, (struct row *)PyByteArray_AsString(rows), variant, threads);
    for (Py_ssize_t i = 0; i < count; i++) free(tensors[i].axes);
    free(tensors);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* Tensors are read in portions, which bounds the memory for their descriptions. */
#define PORTION 512

struct survey {
    PyObject *interface[INTERFACE_SIZE], *formats, *others, *on_gpu;
    struct row *rows;
    struct outline *outlines;
    int64_t *versions;
};

/* Returns 1 if the kernel can read it, and else notes its index for the caller. */
static int survey_one(struct survey *survey, PyObject *object, Py_ssize_t at, struct tensor *found, PyObject **storage) {
    PyObject *const *interface = survey->interface;
    PyObject *part = NULL, *format = NULL;
    enum place place = UNUSUAL;
    survey->outlines[at] = (struct outline){0};
    survey->versions[at] = 0;
    if (PyObject_TypeCheck(object, (PyTypeObject *)interface[TENSOR_TYPE])) {
        part = local_part(object, interface, &survey->versions[at]);
        /* A dtype lives for ever, so its address stands for it. */
        PyObject *dtype = PyObject_GetAttr(part, interface[DTYPE]);
        if (dtype) format = PyDict_GetItem(survey->formats, dtype), Py_DECREF(dtype);
        else number_from(NULL);
        int64_t count = ASK(part, NUMEL);
        survey->outlines[at] = (struct outline){(uintptr_t)dtype, count};
        *found = (struct tensor){.count = count > 0 ? count : 0, .result = &survey->rows[at]};
        found->format = format ? PyLong_AsSize_t(format) : FORMAT_COUNT;
        if (found->format < FORMAT_COUNT && is_ordinary(part, interface))
            place = locate(part, interface, found, storage);
    }
    int is_readable = place == DENSE_ON_CPU;
    if (!is_readable) {
        Py_CLEAR(*storage);
        PyObject *index = PyLong_FromSsize_t(at);
        if (index && place == DENSE_ON_GPU) PyDict_SetItem(survey->on_gpu, index, part);
        else if (index) PyList_Append(survey->others, index);
        Py_XDECREF(index);
    }
    Py_XDECREF(part);
    return is_readable;
}

static int survey_all(struct survey *survey, PyObject *objects, int threads) {
    for (Py_ssize_t at = 0; at < PyTuple_Size(objects) && !PyErr_Occurred();) {
        struct tensor tensors[PORTION];
        PyObject *storages[PORTION];
        size_t count = 0;
        for (; count < PORTION && at < PyTuple_Size(objects) && !PyErr_Occurred(); at++) {
            storages[count] = NULL;
            count += survey_one(survey, PyTuple_GetItem(objects, at), at, &tensors[count], &storages[count]);
        }
        if (count && !PyErr_Occurred()) run_kernel(tensors, count, 0, threads);
        while (count) Py_DECREF(storages[--count]);
    }
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *measure_torch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *objects, *interface, *result = NULL;
    struct survey survey;
    int threads;
    if (!PyArg_ParseTuple(arguments, "O!O!O!i", &PyTuple_Type, &objects, &PyTuple_Type, &interface, &PyDict_Type,
                          &survey.formats, &threads))
        return NULL;
    for (int i = 0; i < INTERFACE_SIZE; i++)
        if (!(survey.interface[i] = PyTuple_GetItem(interface, i))) return NULL;
    Py_ssize_t count = PyTuple_Size(objects);
    PyObject *rows = PyByteArray_FromStringAndSize(NULL, count * sizeof(struct row));
    PyObject *outlines = PyBytes_FromStringAndSize(NULL, count * sizeof(struct outline));
    PyObject *versions = PyBytes_FromStringAndSize(NULL, count * sizeof(int64_t));
    survey.others = PyList_New(0), survey.on_gpu = PyDict_New();
    if (rows && outlines && versions && survey.others && survey.on_gpu) {
        survey.rows = memset(PyByteArray_AsString(rows), 0, count * sizeof(struct row));
        survey.outlines = (struct outline *)PyBytes_AsString(outlines);
        survey.versions = (int64_t *)PyBytes_AsString(versions);
        if (!survey_all(&survey, objects, threads))
            result = PyTuple_Pack(5, rows, outlines, versions, survey.on_gpu, survey.others);
    }
    Py_XDECREF(rows), Py_XDECREF(outlines), Py_XDECREF(versions);
    Py_XDECREF(survey.others), Py_XDECREF(survey.on_gpu);
    return result;
}

static int add_names(PyObject *module, const char *attribute, const char *const *names, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *name = PyUnicode_FromString(names[i]);
        if (!name || PyTuple_SetItem(tuple, i, name)) Py_CLEAR(tuple);
    }
    int failed = PyModule_AddObjectRef(module, attribute, tuple);
    Py_XDECREF(tuple);
    return failed;
}

static PyMethodDef methods[] = {
    {"measure", measure, METH_VARARGS,
     "measure(tensors, rows, variant, threads) fills in a bytearray of STATS rows.\n\n"
     "A tensor is (address, count, format), (address, count, format, shape, strides in bytes), or None to\n"
     "leave its row as it is. `format` and `variant` are indices into FORMATS and VARIANTS."},
    {"measure_torch", measure_torch, METH_VARARGS,
     "measure_torch(objects, interface, formats, threads) -> rows, outlines, versions, on_gpu, others.\n\n"
     "Reads those of the objects that are dense torch tensors in CPU memory. `on_gpu` has the dense ones of\n"
     "a GPU by index, and `others` the indices of the rest. `formats` maps dtypes to indices into FORMATS."},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    const char *variant_names[MAX_VARIANTS];
    variant_count = supported_variants(variants);
    for (int i = 0; i < variant_count; i++) variant_names[i] = variants[i]->name;
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_names(module, "FORMATS", format_names, FORMAT_COUNT) ||
                   add_names(module, "VARIANTS", variant_names, variant_count)))
        Py_CLEAR(module);
    return module;
}

/* Asks torch tensors where their memory is, through torch's Python interface, so any build of torch serves.
 * No address is kept from one call to the next: each is asked for anew, and its storage is held meanwhile. */

/* The layout of INTERFACE in torch_tensors.py: types, then names of attributes, then methods. */
enum interface {
    TENSOR_TYPE, PARAMETER_TYPE,
    LOCAL_PART, DTYPE, VERSION, IS_CPU, IS_CUDA, IS_NESTED,
    NUMEL, IS_CONTIGUOUS, IS_NEG, DATA_PTR, STORAGE, STORAGE_OFFSET, STORAGE_BYTES, INTERFACE_SIZE
};

enum place { UNUSUAL, DENSE_ON_CPU, DENSE_ON_GPU };

/* What tells one listing of tensors from another. */
struct outline {
    uint64_t dtype, count;
};

/* Takes the reference. -1 where torch refused to answer, which leaves the tensor to the slow path. */
static int64_t number_from(PyObject *answer) {
    int64_t number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    if (number == -1 && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return number;
}

#define READ(object, name) number_from(PyObject_GetAttr(object, interface[name]))
#define ASK(object, method) number_from(PyObject_CallFunctionObjArgs(interface[method], object, NULL))

static int is_ordinary(PyObject *object, PyObject *const *interface) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == interface[PARAMETER_TYPE] || type == interface[TENSOR_TYPE];
}

/* Sets `*storage` to a new reference unless it gives UNUSUAL. */
static enum place locate(PyObject *object, PyObject *const *interface, struct tensor *found, PyObject **storage) {
    if (!found->count || ASK(object, IS_CONTIGUOUS) != 1 || ASK(object, IS_NEG) || READ(object, IS_NESTED))
        return UNUSUAL;
    enum place place = READ(object, IS_CPU) == 1 ? DENSE_ON_CPU : READ(object, IS_CUDA) == 1 ? DENSE_ON_GPU : UNUSUAL;
    if (place == UNUSUAL) return UNUSUAL;
    *storage = PyObject_CallFunctionObjArgs(interface[STORAGE], object, NULL);
    if (!*storage) return number_from(NULL), UNUSUAL;
    int64_t address = ASK(object, DATA_PTR), offset = ASK(object, STORAGE_OFFSET);
    int64_t item_bytes = format_bytes[found->format], available = ASK(*storage, STORAGE_BYTES);
    /* FSDP frees a parameter's memory between uses, and leaves its shape as it was. */
    if (address <= 0 || offset < 0 || (offset + (int64_t)found->count) * item_bytes > available) {
        Py_CLEAR(*storage);
        return UNUSUAL;
    }
    found->data = (const char *)(uintptr_t)address;
    return place;
}

/* Returns a new reference to the part of a tensor that this rank holds, and adds up the counts of writes.
 * A write through a DTensor moves its count, and one through `to_local()` that of its local part. */
static PyObject *local_part(PyObject *object, PyObject *const *interface, int64_t *version) {
    PyObject *part = is_ordinary(object, interface) ? NULL : PyObject_GetAttr(object, interface[LOCAL_PART]);
    if (!part) number_from(NULL);
    /* An inference tensor keeps no count. */
    int64_t own = READ(object, VERSION), inner = part ? READ(part, VERSION) : 0;
    *version = (own > 0 ? own : 0) + (inner > 0 ? inner : 0);
    return part ? part : Py_NewRef(object);
}

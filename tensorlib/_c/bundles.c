/* A flat bundle as a dict of arrays. Bundle.numpy in _bundle.py is the reference. */
#include "native.h"

enum { DTYPE, SHAPE, OFFSET, COLUMN_MAJOR, SLOTS };
static const char *const slot_names[SLOTS] = {"dtype", "shape", "offset", "column_major"};
static Py_ssize_t offsets[SLOTS];
static PyObject *entry_type, *numpy_dtype, *data_name;

enum { MOST_AXES = 32 }; /* in NumPy 1 */

/* These give NULL with no exception for what is left to Python. */

/* decode_manifest has checked that the entry fits the data. */
static PyObject *array_of(PyObject *entry, PyObject *owner, char *data, int flags) {
    if (!Py_IS_TYPE(entry, (PyTypeObject *)entry_type)) return NULL;
    PyObject *lengths = *slot_at(entry, offsets[SHAPE]);
    npy_intp shape[MOST_AXES];
    if (!PyTuple_Check(lengths) || PyTuple_GET_SIZE(lengths) > MOST_AXES) return NULL;
    int ndim = (int)PyTuple_GET_SIZE(lengths);
    for (int axis = 0; axis < ndim; axis++)
        shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(lengths, axis));
    data += PyLong_AsSsize_t(*slot_at(entry, offsets[OFFSET]));
    if (PyErr_Occurred()) return NULL;
    if (*slot_at(entry, offsets[COLUMN_MAJOR]) == Py_True) flags |= NPY_ARRAY_F_CONTIGUOUS;
    PyObject *dtype = PyObject_CallOneArg(numpy_dtype, *slot_at(entry, offsets[DTYPE]));
    if (!dtype) return NULL;
    PyObject *array = array_over(owner, data, (PyArray_Descr *)dtype, ndim, shape, NULL, flags);
    Py_DECREF(dtype);
    return array;
}

/* In format 1, the only extension is that for integers. */
static PyObject *integer_of(PyObject *extension) {
    PyObject *data = PyObject_GetAttr(extension, data_name), *integer = NULL;
    Py_ssize_t size = data && PyBytes_Check(data) ? PyBytes_GET_SIZE(data) : 0;
    if (size > 0 && size <= 8) {
        const unsigned char *bytes = (const unsigned char *)PyBytes_AS_STRING(data);
        uint64_t bits = bytes[size - 1] >> 7 ? UINT64_MAX : 0;
        while (size--) bits = bits << 8 | bytes[size];
        integer = PyLong_FromLongLong((long long)bits);
    }
    Py_XDECREF(data);
    return integer;
}

static PyObject *flat_arrays(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !PyDict_Check(args[0]) || !PyList_Check(args[1]) || !PyArray_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "it takes a tree, its entries, memory and a start");
    PyArrayObject *memory = (PyArrayObject *)args[2];
    char *data = PyArray_BYTES(memory) + PyLong_AsSsize_t(args[3]);
    int flags = PyArray_FLAGS(memory) & NPY_ARRAY_WRITEABLE;
    PyObject *owner = PyErr_Occurred() ? NULL : PyPickleBuffer_FromObject(args[2]); /* as_buffer */
    PyObject *result = owner ? PyDict_Copy(args[0]) : NULL, *key, *node;
    for (Py_ssize_t at = 0; result && PyDict_Next(args[0], &at, &key, &node);) {
        PyObject *value = NULL;
        if (is_plain(node)) continue;
        if (PyLong_CheckExact(node)) {
            PyObject *entry = PyList_GetItem(args[1], PyLong_AsSsize_t(node));
            value = entry ? array_of(entry, owner, data, flags) : NULL;
        } else if (!PyDict_Check(node) && !PyList_Check(node)) {
            value = integer_of(node);
        }
        if (!value || PyDict_SetItem(result, key, value) < 0) Py_CLEAR(result);
        Py_XDECREF(value);
    }
    Py_XDECREF(owner);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

static PyObject *know_entries(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *type, *function;
    if (!PyArg_ParseTuple(args, "O!O", &PyType_Type, &type, &function)) return NULL;
    for (int i = 0; i < SLOTS; i++)
        if ((offsets[i] = slot_offset(type, slot_names[i])) < 0) return NULL;
    Py_XSETREF(entry_type, Py_NewRef(type));
    Py_XSETREF(numpy_dtype, Py_NewRef(function));
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"flat_arrays", (PyCFunction)(void (*)(void))flat_arrays, METH_FASTCALL, NULL},
    {"know_entries", know_entries, METH_VARARGS, NULL},
    {0},
};

int add_bundles(PyObject *module) {
    data_name = PyUnicode_InternFromString("data");
    return data_name ? PyModule_AddFunctions(module, functions) : -1;
}

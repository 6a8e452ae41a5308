/* Making a Tensor, whose slots are described in _view.py. */
#include "native.h"

#include <structmember.h>

enum { SOURCE, MEMBER, START, DTYPE, KNOWN, MEMORY, ARRAY, ELEMENT, LOADED, SLOTS };
static const char *const slot_names[SLOTS] = {
    "_source", "_member", "_start", "_dtype", "_known", "_memory", "_array", "_element", "_loaded",
};
static Py_ssize_t offsets[SLOTS];
static PyTypeObject *tensor_type;

Py_ssize_t slot_offset(PyObject *type, const char *name) {
    PyObject *slot = PyObject_GetAttrString(type, name);
    if (!slot) return -1;
    Py_ssize_t offset = -1;
    if (Py_IS_TYPE(slot, &PyMemberDescr_Type))
        offset = ((PyMemberDescrObject *)slot)->d_member->offset;
    else
        PyErr_Format(PyExc_TypeError, "%s is not a slot of %R", name, type);
    Py_DECREF(slot);
    return offset;
}

PyObject *array_over(PyObject *owner, void *data, PyArray_Descr *dtype, int ndim,
                     const npy_intp *shape, const npy_intp *strides, int flags) {
    Py_INCREF(dtype);
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, strides, data, flags, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(owner)) < 0)
        Py_CLEAR(array);
    return array;
}

PyObject *make_tensor(PyObject *source, PyObject *member, PyObject *start, PyObject *layout,
                      PyObject *memory, PyObject *array) {
    PyObject *tensor = tensor_type->tp_alloc(tensor_type, 0);
    if (!tensor) return NULL;
    PyObject *dtype = (PyObject *)PyArray_DESCR((PyArrayObject *)array);
    PyObject *values[SLOTS] = {source, member, start, dtype, layout, memory, array, Py_None, Py_None};
    for (int i = 0; i < SLOTS; i++) *slot_at(tensor, offsets[i]) = Py_NewRef(values[i]);
    return tensor;
}

/* As in _core/memory.py. */
static PyObject *as_writable(PyObject *Py_UNUSED(module), PyObject *object) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_Check(object) || !PyArray_ISALIGNED(array) || PyArray_ISUSERDEF(array))
        Py_RETURN_NONE;
    return array_over(object, PyArray_DATA(array), PyArray_DESCR(array), PyArray_NDIM(array),
                      PyArray_DIMS(array), PyArray_STRIDES(array), NPY_ARRAY_WRITEABLE);
}

static PyObject *know_tensor(PyObject *Py_UNUSED(module), PyObject *type) {
    for (int i = 0; i < SLOTS; i++)
        if ((offsets[i] = slot_offset(type, slot_names[i])) < 0) return NULL;
    Py_XSETREF(tensor_type, (PyTypeObject *)Py_NewRef(type));
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"as_writable", as_writable, METH_O, NULL},
    {"know_tensor", know_tensor, METH_O, NULL},
    {0},
};

int add_tensors(PyObject *module) { return PyModule_AddFunctions(module, functions); }

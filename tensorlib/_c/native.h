/* What the files of the extension share. Each includes this first. */
#ifndef TENSORLIB_NATIVE_H
#define TENSORLIB_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#ifdef Py_GIL_DISABLED /* the install goes on without it */
#error "the extension relies on the GIL"
#endif

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tensorlib_numpy_api
#ifndef NATIVE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

/* Each adds its types and functions to the module, and returns -1 with an exception if it fails. */
int add_bundles(PyObject *module);
int add_channels(PyObject *module);
int add_reads(PyObject *module);
int add_mappings(PyObject *module);
int add_tensors(PyObject *module);

/* Where the instances of a class keep one of its __slots__, or -1 with an exception. */
Py_ssize_t slot_offset(PyObject *type, const char *name);

/* The slot at such an offset. It is NULL until it is set. */
static inline PyObject **slot_at(PyObject *object, Py_ssize_t offset) {
    return (PyObject **)((char *)object + offset);
}

/* Whether a node of a manifest's tree stands for itself, and has no members. */
static inline int is_plain(PyObject *node) {
    return PyFloat_CheckExact(node) || PyUnicode_CheckExact(node) || PyBool_Check(node) ||
           node == Py_None;
}

/* A new array over bytes that `owner` keeps alive. `strides` may be NULL, and `flags` may have
 * NPY_ARRAY_WRITEABLE and NPY_ARRAY_F_CONTIGUOUS. The caller has checked that it fits. */
PyObject *array_over(PyObject *owner, void *data, PyArray_Descr *dtype, int ndim,
                     const npy_intp *shape, const npy_intp *strides, int flags);

/* A new Tensor, as `make_tensor` in _tensor.py gives. No reference is stolen.
 *
 * `memory` is `source.memory`, and `array` is the tensor's values within it, which nobody else may
 * be given. `layout` may be None, unless the array is empty. */
PyObject *make_tensor(PyObject *source, PyObject *member, PyObject *start, PyObject *layout,
                      PyObject *memory, PyObject *array);

/* A private mapping of a file's first `size` bytes, as a read-only array of bytes. Its base unmaps
 * it, and has `address` and `size` as a Mapping in _core/mapping.py does. It keeps the GIL.
 *
 * It gives NULL with no exception if the kernel refuses or mappings are nearly exhausted. The
 * Python code should then try, and say why. */
PyObject *map_private(int fd, size_t size, int copy_on_write);

#endif

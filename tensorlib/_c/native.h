/* What the files of the extension share. Each includes this first. */
#ifndef TENSORLIB_NATIVE_H
#define TENSORLIB_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tensorlib_numpy_api
#ifndef NATIVE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

/* Each adds its types and functions to the module, and returns -1 with an exception if it fails. */
int add_channels(PyObject *module);
int add_reads(PyObject *module);

#endif

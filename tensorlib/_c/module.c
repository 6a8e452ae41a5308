/* tensorlib._native: the hot calls in C. Only tensorlib/_core/native.py imports it.
 *
 * It handles the usual case of each call, and leaves every other case, and every error message,
 * to the Python code that is the reference.
 */
#define NATIVE_IMPORTS_NUMPY
#include "native.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorlib._native", .m_size = -1};

PyMODINIT_FUNC PyInit__native(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_reads(module) < 0 || add_bundles(module) < 0 || add_channels(module) < 0)) Py_CLEAR(module);
    return module;
}

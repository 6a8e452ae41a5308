#include "native.h"

int add_reads(PyObject *module) { return module ? 0 : -1; }

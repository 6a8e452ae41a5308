#include "native.h"

int add_reads(PyObject *module) { return add_mappings(module) < 0 ? -1 : add_tensors(module); }

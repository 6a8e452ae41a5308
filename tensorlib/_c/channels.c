#include "native.h"

int add_channels(PyObject *module) { return module ? 0 : -1; }

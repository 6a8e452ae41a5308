/* Private mappings of files. _core/mapping.py is the reference, and gives the reasons. */
#include "native.h"

#include <structmember.h>
#include <sys/mman.h>

#define PRIVATE (MAP_PRIVATE | MAP_NORESERVE)
/* Unmapping more than this takes long enough for other threads to be worth running. */
#define QUICK_BYTES (256 * 1024)

typedef struct {
    PyObject_HEAD
    PyObject *address; /* as it is in `live` */
    Py_ssize_t size;
    char *start;
} Mapping;

static PyObject *live; /* Mapping.live */
static Py_ssize_t budget, page, huge_page;
static char *vacated; /* the place of the last large mapping */
static size_t vacated_size;

static size_t whole_pages(size_t size) { return size + -size % (size_t)page; }

static char *map_file(int fd, size_t size, int protection) {
    size_t huge = (size_t)huge_page;
    if (size < huge) return mmap(NULL, size, protection, PRIVATE, fd, 0);
    size = whole_pages(size);
    if (size == vacated_size) {
        vacated_size = 0;
        char *start = mmap(vacated, size, protection, PRIVATE, fd, 0);
        if (start == MAP_FAILED || (uintptr_t)start % huge == 0) return start;
        munmap(start, size);
    }
    char *area = mmap(NULL, size + huge, PROT_NONE, PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED) return area;
    size_t lead = -(uintptr_t)area % huge;
    char *start = mmap(area + lead, size, protection, PRIVATE | MAP_FIXED, fd, 0);
    if (start == MAP_FAILED) {
        munmap(area, size + huge);
        return start;
    }
    if (lead) munmap(area, lead);
    munmap(start + size, huge - lead);
    return start;
}

static void release(Mapping *self) {
    size_t size = (size_t)self->size;
    if (self->address) PySet_Discard(live, self->address); /* which cannot fail for an int */
    Py_XDECREF(self->address);
    if (size <= QUICK_BYTES) {
        munmap(self->start, size);
    } else {
        Py_BEGIN_ALLOW_THREADS
        munmap(self->start, size);
        Py_END_ALLOW_THREADS
    }
    if (self->size >= huge_page) vacated = self->start, vacated_size = whole_pages(size);
    PyObject_Free(self);
}

static PyMemberDef members[] = {
    {"address", T_OBJECT_EX, offsetof(Mapping, address), READONLY, NULL},
    {"size", T_PYSSIZET, offsetof(Mapping, size), READONLY, NULL},
    {0},
};

static PyTypeObject mapping_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "tensorlib._native.Mapping",
    .tp_basicsize = sizeof(Mapping),
    .tp_dealloc = (destructor)release,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_members = members,
};

PyObject *map_private(int fd, size_t size, int copy_on_write) {
    if (!live || PySet_GET_SIZE(live) >= budget || size > PY_SSIZE_T_MAX / 2) return NULL;
    char *start = map_file(fd, size, copy_on_write ? PROT_READ | PROT_WRITE : PROT_READ);
    if (start == MAP_FAILED) return NULL;
    Mapping *self = PyObject_New(Mapping, &mapping_type);
    if (!self) {
        munmap(start, size);
        return NULL;
    }
    self->start = start;
    self->size = (Py_ssize_t)size;
    self->address = PyLong_FromVoidPtr(start);
    PyObject *memory = NULL;
    if (self->address && PySet_Add(live, self->address) == 0) {
        PyArray_Descr *byte = PyArray_DescrFromType(NPY_UINT8);
        memory = array_over((PyObject *)self, start, byte, 1, &(npy_intp){self->size}, NULL, 0);
        Py_DECREF(byte);
    }
    Py_DECREF(self);
    return memory;
}

static PyObject *know_mappings(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *set;
    if (!PyArg_ParseTuple(args, "O!nnn", &PySet_Type, &set, &budget, &page, &huge_page)) return NULL;
    Py_XSETREF(live, Py_NewRef(set));
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"know_mappings", know_mappings, METH_VARARGS, NULL},
    {0},
};

int add_mappings(PyObject *module) {
    return PyType_Ready(&mapping_type) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}

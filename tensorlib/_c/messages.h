/* Between a channel's member, in channels.c, and its messages, in messages.c. */
#ifndef TENSORLIB_MESSAGES_H
#define TENSORLIB_MESSAGES_H

#include "native.h"

enum { FLAT_MEMBERS = 64, MANIFEST_BYTES = 4096 };

/* A value that is ready to be copied into a message. It owns a reference to each array. */
typedef struct {
    int count;
    PyArrayObject *arrays[FLAT_MEMBERS];
    size_t offsets[FLAT_MEMBERS], sizes[FLAT_MEMBERS], data_size;
    size_t manifest_size; /* more than MANIFEST_BYTES if it did not fit */
    unsigned char manifest[MANIFEST_BYTES];
} Encoded;

/* Returns 1, or 0 for a value that Python must encode, or -1. Call `forget` after any of these. */
int encode(Encoded *encoded, PyObject *value, PyObject *metadata);
void copy_data(const Encoded *encoded, unsigned char *to); /* it needs no GIL */
void forget(Encoded *encoded);

/* These give NULL with no exception for a message that Python must read, or say what is wrong with. */

/* The Form of a manifest, from messages.py. `last` is NULL, or one for the same size of data. */
PyObject *decode(PyObject *packed, size_t data_size, PyObject *last);
int is_tensor(PyObject *form);

/* A read-only array of so many bytes, for the caller to fill. */
PyObject *new_memory(size_t size);

/* The value that a Form describes. For a tensor, the memory may be filled later. */
PyObject *open_message(PyObject *form, PyObject *memory, int copy_on_write);

int add_messages(PyObject *module);

#endif

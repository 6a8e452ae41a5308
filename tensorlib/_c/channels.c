/* The base of a channel's members. _client/channels/ is the reference.
 *
 * Each method does the usual case of a call, or says that it has done nothing, and Python then does
 * the same call in full. None takes the member's mutex. It looks that no thread has it, and from then
 * until its change is complete it keeps the GIL and runs nothing that could give the GIL up.
 */
#include "messages.h"

#include <fcntl.h>
#include <structmember.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>

#define TLI_RING_ONLY
#include "tensorlib.h"

/* Long enough for another core to answer. Python then waits on, and gives its core away. */
#define WATCH_NANOSECONDS 5000

typedef struct {
    PyObject_HEAD
    char is_open, must_ring, reports; /* Python shares the fields that `members` lists */
    char copy_on_write;
    int kind, folder;
    unsigned long long next, missed;
    PyObject *unread, *files, *memory, *channel, *mutex_is_locked, *bells;
    PyObject *packed, *form; /* of the last message, as the next is probably like it */
    size_t data_size;
    uint64_t limit; /* there is room for every message with a lower number */
    unsigned watches_to_skip, watch_backoff;
    tli_ring ring;
} Member;

enum { NUMBER, FD, SIZE, FILE_SLOTS };
static Py_ssize_t in_file[FILE_SLOTS];
static size_t threaded_bytes; /* from this size on, Python copies on several threads */
static PyObject *ring_bell_name, *memory_name;

static PyObject *leave_to_python(PyObject *nothing) {
    return PyErr_Occurred() ? NULL : Py_NewRef(nothing);
}

static int is_usable(Member *self) {
    if (!self->is_open || tli_load(self->ring.bytes + TLI_AT_DELETED)) return 0;
    PyObject *is_locked = PyObject_CallNoArgs(self->mutex_is_locked);
    Py_XDECREF(is_locked);
    return is_locked == Py_False;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Watch the ring for a moment; ever more rarely where that fails, as when both ends share a core. */
static int watch(Member *self, int (*is_ready)(Member *)) {
    if (self->watches_to_skip) {
        self->watches_to_skip--;
        return 0;
    }
    for (int64_t end = nanoseconds() + WATCH_NANOSECONDS; nanoseconds() < end;) {
        for (int i = 0; i < 8; i++) {
            if (is_ready(self)) {
                self->watch_backoff = 0;
                return 1;
            }
            tli_relax();
        }
    }
    self->watches_to_skip = self->watch_backoff / 4;
    if (self->watch_backoff < 255) self->watch_backoff = 2 * self->watch_backoff + 1;
    return 0;
}

static int ring_bell(Member *self, uint64_t member) {
    PyObject *id = PyLong_FromUnsignedLongLong(member);
    if (!id) return -1;
    PyObject *bell = PyDict_GetItem(self->bells, id);
    int fd = bell && bell != Py_None ? PyObject_AsFileDescriptor(bell) : -1;
    if (fd >= 0) { /* if this fails, it is ringing already or has ended */
        send(fd, "", 1, MSG_NOSIGNAL);
    } else if (bell != Py_None) {
        PyErr_Clear();
        Py_XDECREF(PyObject_CallMethodOneArg((PyObject *)self, ring_bell_name, id));
    }
    Py_DECREF(id);
    return PyErr_Occurred() ? -1 : 0;
}

static int wake(Member *self, int table) {
    unsigned entry = 0;
    for (uint64_t member; (member = tli_ring_sleeper(&self->ring, table, &entry));)
        if (ring_bell(self, member) < 0) return -1;
    return 0;
}

static int lock_file(int fd, short type) {
    struct flock request = {.l_type = type, .l_len = 1};
    return fcntl(fd, F_OFD_SETLK, &request) == 0;
}

/* ---- Sending ---- */

static int has_room(Member *self) {
    uint64_t head = tli_ring_head(&self->ring);
    if (head >= self->limit) self->limit = tli_ring_oldest_unread(&self->ring) + self->ring.depth;
    return head < self->limit && !(head >> 63);
}

static int lock_with_room(Member *self) {
    if (!has_room(self) || tli_ring_try_lock(&self->ring, TLI_SENDERS_LOCK) >= 0) return 0;
    const unsigned char *bytes = self->ring.bytes;
    if (has_room(self) && !tli_load(bytes + TLI_AT_FINISHED) && !tli_load(bytes + TLI_AT_DELETED))
        return 1;
    tli_ring_unlock(&self->ring);
    return 0;
}

/* Take the next slot out of the subscribers' caches now, while nobody is waiting for it. */
static void claim_lines(const unsigned char *slot, size_t size) {
    for (size_t at = 0; at < TLI_SLOT_BODY + size; at += 64) {
#ifdef __x86_64__ /* where the built-in function only fetches for reading, without -mprfchw */
        __asm__ volatile("prefetchw %0" : : "m"(slot[at]));
#else
        __builtin_prefetch(slot + at, 1);
#endif
    }
}

/* `encoded` has the data, unless that is in a file. */
static PyObject *commit(Member *self, const Encoded *encoded, uint64_t file, size_t data_size,
                        const void *manifest, size_t manifest_size) {
    if (self->kind != TLI_SENDER || !is_usable(self)) return leave_to_python(Py_False);
    if (!lock_with_room(self) && !watch(self, lock_with_room)) Py_RETURN_FALSE;
    uint64_t head = tli_ring_head(&self->ring);
    unsigned char *body = tli_ring_begin(&self->ring, head);
    if (encoded) copy_data(encoded, body);
    if (manifest_size <= TLI_INLINE_BYTES)
        memcpy(body + (encoded ? data_size : 0), manifest, manifest_size);
    tli_ring_commit(&self->ring, head, file, data_size, manifest_size);
    tli_ring_unlock(&self->ring);
    if (wake(self, TLI_AT_FOR_MESSAGE) < 0) return NULL;
    if (encoded && has_room(self))
        claim_lines(tli_ring_slot(&self->ring, head + 1), data_size + manifest_size);
    Py_RETURN_TRUE;
}

static PyObject *commit_now(Member *self, PyObject *args) {
    unsigned long long file;
    Py_ssize_t data_size, size;
    const char *manifest;
    if (!PyArg_ParseTuple(args, "Kny#", &file, &data_size, &manifest, &size)) return NULL;
    return commit(self, NULL, file, (size_t)data_size, manifest, (size_t)size);
}

/* A field of a MessageFile. */
static uint64_t field(PyObject *file, int which) {
    return PyLong_AsUnsignedLongLongMask(*slot_at(file, in_file[which]));
}

/* A kept file for `size` bytes, which leaves `files` with a shared lock, or NULL. */
static PyObject *reuse(Member *self, size_t size) {
    if (self->kind != TLI_SENDER || !self->files || !self->is_open || !has_room(self)) return NULL;
    for (Py_ssize_t at = PyList_GET_SIZE(self->files); at--;) {
        PyObject *file = PyList_GET_ITEM(self->files, at);
        uint64_t number = field(file, NUMBER), capacity = field(file, SIZE);
        int fd = (int)field(file, FD);
        if (capacity < size || capacity > 2 * size || tli_ring_needs(&self->ring, number) ||
            !lock_file(fd, F_WRLCK))
            continue;
        /* Until the lock was ours, the service could free it, and another sender could send it. */
        int is_freed = lseek(fd, 0, SEEK_END) != (off_t)capacity;
        if (is_freed || tli_ring_needs(&self->ring, number) || !lock_file(fd, F_RDLCK)) {
            lock_file(fd, F_UNLCK);
            return NULL;
        }
        Py_INCREF(file);
        if (PySequence_DelItem(self->files, at) < 0) Py_CLEAR(file);
        return file;
    }
    return NULL;
}

/* The start of a file that was reused, once the time of this use is there. */
static unsigned char *begin_file(PyObject *file) {
    PyObject *memory = PyObject_GetAttr(file, memory_name); /* which the file keeps */
    if (!memory) return NULL;
    unsigned char *start = PyArray_DATA((PyArrayObject *)memory);
    Py_DECREF(memory);
    tli_store(start, (uint64_t)time(NULL));
    return start;
}

static PyObject *reuse_now(Member *self, PyObject *size) {
    size_t nbytes = PyLong_AsSize_t(size);
    PyObject *file = PyErr_Occurred() ? NULL : reuse(self, nbytes);
    if (file && !begin_file(file)) Py_CLEAR(file);
    return file ? file : leave_to_python(Py_None);
}

static PyObject *send_large(Member *self, const Encoded *encoded) {
    PyObject *file = reuse(self, TLI_MESSAGE_FILE_START + encoded->data_size), *result = NULL;
    if (!file) return leave_to_python(Py_False);
    unsigned char *start = begin_file(file);
    if (start) {
        Py_BEGIN_ALLOW_THREADS
        copy_data(encoded, start + TLI_MESSAGE_FILE_START);
        Py_END_ALLOW_THREADS
        result = commit(self, NULL, field(file, NUMBER), encoded->data_size, encoded->manifest,
                        encoded->manifest_size);
    }
    if (result == Py_True) {
        lock_file((int)field(file, FD), F_UNLCK);
        if (PyList_Append(self->files, file) < 0) Py_CLEAR(result);
    } else if (result) {
        Py_SETREF(result, Py_BuildValue("Ony#", file, (Py_ssize_t)encoded->data_size,
                                        encoded->manifest, (Py_ssize_t)encoded->manifest_size));
    }
    Py_DECREF(file);
    return result;
}

/* True if it was sent, and False if nothing was done. If the room went while a file was being
 * filled, it gives the arguments for Sender.send_file. */
static PyObject *send_now(Member *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "it takes a value and its metadata");
    Encoded encoded;
    PyObject *result;
    if (encode(&encoded, args[0], args[1]) <= 0 || encoded.data_size >= threaded_bytes)
        result = leave_to_python(Py_False);
    else if (encoded.data_size + encoded.manifest_size > TLI_INLINE_BYTES)
        result = send_large(self, &encoded);
    else
        result = commit(self, &encoded, 0, encoded.data_size, encoded.manifest, encoded.manifest_size);
    forget(&encoded);
    return result;
}

/* ---- Receiving ---- */

static int has_message(Member *self) { return tli_ring_head(&self->ring) != self->next; }

/* A private mapping of a message's file, which holds the file. No thread can fork meanwhile. */
static PyObject *map_message(Member *self, const tli_slot *slot) {
    char name[96];
    snprintf(name, sizeof name, "%.64s.message.%llx", PyUnicode_AsUTF8(self->channel),
             (unsigned long long)slot->file);
    int fd = openat(self->folder, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0) return NULL;
    struct stat file;
    PyObject *whole = NULL, *memory = NULL;
    if (lock_file(fd, F_RDLCK) && fstat(fd, &file) == 0 &&
        (uint64_t)file.st_size >= TLI_MESSAGE_FILE_START + slot->data_size)
        whole = map_private(fd, (size_t)file.st_size, self->copy_on_write);
    close(fd);
    if (whole) {
        PyArrayObject *array = (PyArrayObject *)whole;
        memory = array_over(PyArray_BASE(array), PyArray_BYTES(array) + TLI_MESSAGE_FILE_START,
                            PyArray_DESCR(array), 1, &(npy_intp){(npy_intp)slot->data_size}, NULL, 0);
        Py_DECREF(whole);
    }
    return memory;
}

static int is_like_the_last(const Member *self, const tli_slot *slot) {
    return self->form && slot->data_size == self->data_size &&
           slot->manifest_size == (size_t)PyBytes_GET_SIZE(self->packed) &&
           !memcmp(slot->manifest, PyBytes_AS_STRING(self->packed), slot->manifest_size);
}

static PyObject *form_of(Member *self, const tli_slot *slot) {
    if (is_like_the_last(self, slot)) return Py_NewRef(self->form);
    PyObject *packed =
        PyBytes_FromStringAndSize((const char *)slot->manifest, (Py_ssize_t)slot->manifest_size);
    PyObject *last = slot->data_size == self->data_size ? Py_XNewRef(self->form) : NULL;
    PyObject *form = NULL;
    if (packed && tli_slot_is_unchanged(slot)) form = decode(packed, slot->data_size, last);
    Py_XDECREF(last);
    if (form) {
        PyObject *old_packed = self->packed, *old_form = self->form;
        self->packed = Py_NewRef(packed), self->form = Py_NewRef(form);
        self->data_size = slot->data_size;
        Py_XDECREF(old_packed);
        Py_XDECREF(old_form);
    }
    Py_XDECREF(packed);
    return form;
}

/* A value, and the memory that it is over. */
typedef struct {
    PyObject *form, *memory, *value;
} Message;

static void discard(Message *message) {
    Py_CLEAR(message->value);
    Py_CLEAR(message->memory);
    Py_CLEAR(message->form);
}

/* Fill in a message, which may have been made ready for a form. Returns whether that worked. */
static int read_slot(Member *self, uint64_t number, Message *message) {
    tli_slot slot;
    if (tli_slot_read(tli_ring_slot(&self->ring, number), number, &slot) <= 0 || !slot.manifest)
        return 0;
    int is_ready = message->value && !slot.file && message->form == self->form &&
                   slot.data_size == self->data_size;
    if (!is_ready) {
        discard(message);
        message->memory = slot.file ? map_message(self, &slot) : new_memory(slot.data_size);
        if (!message->memory) return 0;
    }
    if (slot.data) memcpy(PyArray_DATA((PyArrayObject *)message->memory), slot.data, slot.data_size);
    if (!is_ready || !is_like_the_last(self, &slot)) {
        Py_CLEAR(message->value);
        Py_XSETREF(message->form, form_of(self, &slot));
    }
    if (!message->form || !tli_slot_is_unchanged(&slot)) return 0;
    if (!message->value)
        message->value = open_message(message->form, message->memory, self->copy_on_write);
    return message->value != NULL;
}

static int can_take(Member *self) { return is_usable(self) && PyObject_Size(self->unread) == 0; }

static PyObject *take_now(Member *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "it takes `newest` and `may_wait`");
    if ((self->kind != TLI_LOSSLESS && self->kind != TLI_LOSSY) || !self->unread || !self->is_open)
        Py_RETURN_NONE;
    Message message = {0};
    if (!has_message(self)) {
        if (args[1] != Py_True) Py_RETURN_NONE;
        /* There is time to make the objects of the next message, if it is a small tensor again. */
        if (!self->watches_to_skip && self->form && is_tensor(self->form) &&
            self->data_size <= TLI_INLINE_BYTES) {
            message.form = Py_NewRef(self->form);
            if ((message.memory = new_memory(self->data_size)))
                message.value = open_message(message.form, message.memory, self->copy_on_write);
        }
        if (PyErr_Occurred() || !watch(self, has_message)) {
            discard(&message);
            return leave_to_python(Py_None);
        }
    }
    uint64_t next = self->next, number = next, behind = tli_ring_head(&self->ring) - next;
    uint64_t kept = args[0] == Py_True ? 1 : self->ring.depth;
    if (self->kind == TLI_LOSSY && behind > kept) number += behind - kept;
    /* Reading may run Python code, and so let another thread take this message or close. */
    int is_taken = behind && !(behind >> 63) && read_slot(self, number, &message) &&
                   can_take(self) && self->next == next;
    if (is_taken) {
        self->missed += number - next;
        self->next = number + 1;
        if (self->kind == TLI_LOSSLESS)
            tli_store(tli_ring_entry(&self->ring, self->ring.member) + TLI_ENTRY_CURSOR, number + 1);
        else if (self->reports)
            tli_ring_report(&self->ring, self->next, self->missed);
    }
    PyObject *value = is_taken ? Py_NewRef(message.value) : NULL;
    discard(&message);
    if (!value) return leave_to_python(Py_None);
    int failed = self->kind == TLI_LOSSLESS && wake(self, TLI_AT_FOR_ROOM) < 0;
    if (!failed && self->must_ring) {
        self->must_ring = 0;
        failed = ring_bell(self, self->ring.member) < 0;
    }
    if (failed) Py_CLEAR(value);
    return value;
}

/* ---- The type ---- */

static PyObject *enter(Member *self, PyObject *args) {
    PyObject *memory, *channel, *mutex_is_locked, *bells;
    unsigned long long member;
    int copy_on_write;
    if (!PyArg_ParseTuple(args, "O!UKiiOO!p", &PyArray_Type, &memory, &channel, &member, &self->kind,
                          &self->folder, &mutex_is_locked, &PyDict_Type, &bells, &copy_on_write) ||
        !PyUnicode_AsUTF8(channel))
        return NULL;
    PyArrayObject *array = (PyArrayObject *)memory;
    /* If the ring has been overwritten since Python looked at it, everything is left to Python. */
    if (tli_ring_open(&self->ring, PyArray_DATA(array), (size_t)PyArray_NBYTES(array), member))
        self->kind = TLI_FREE;
    self->copy_on_write = (char)copy_on_write;
    Py_XSETREF(self->memory, Py_NewRef(memory));
    Py_XSETREF(self->channel, Py_NewRef(channel));
    Py_XSETREF(self->mutex_is_locked, Py_NewRef(mutex_is_locked));
    Py_XSETREF(self->bells, Py_NewRef(bells));
    Py_RETURN_NONE;
}

/* Nothing that it refers to refers back to it, so the garbage collector need not know of these. */
static void release(Member *self) {
    PyObject *owned[] = {self->unread, self->files,  self->memory, self->channel,
                         self->bells,  self->packed, self->form,   self->mutex_is_locked};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) Py_XDECREF(owned[i]);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef members[] = {
    {"is_open", T_BOOL, offsetof(Member, is_open), 0, NULL},
    {"must_ring", T_BOOL, offsetof(Member, must_ring), 0, NULL},
    {"reports", T_BOOL, offsetof(Member, reports), 0, NULL},
    {"missed", T_ULONGLONG, offsetof(Member, missed), 0, NULL},
    {"unread", T_OBJECT_EX, offsetof(Member, unread), 0, NULL},
    {"_files", T_OBJECT_EX, offsetof(Member, files), 0, NULL},
    {"_next", T_ULONGLONG, offsetof(Member, next), 0, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"enter", (PyCFunction)enter, METH_VARARGS, NULL},
    {"send_now", (PyCFunction)(void (*)(void))send_now, METH_FASTCALL, NULL},
    {"reuse_now", (PyCFunction)reuse_now, METH_O, NULL},
    {"commit_now", (PyCFunction)commit_now, METH_VARARGS, NULL},
    {"take_now", (PyCFunction)(void (*)(void))take_now, METH_FASTCALL, NULL},
    {0},
};

static PyTypeObject member_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "tensorlib._native.Member",
    .tp_basicsize = sizeof(Member),
    .tp_dealloc = (destructor)release,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_members = members,
    .tp_methods = methods,
    .tp_new = PyType_GenericNew,
};

static PyObject *know_files(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *type;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "On", &type, &nbytes) ||
        (in_file[NUMBER] = slot_offset(type, "number")) < 0 ||
        (in_file[FD] = slot_offset(type, "fd")) < 0 || (in_file[SIZE] = slot_offset(type, "size")) < 0)
        return NULL;
    threaded_bytes = (size_t)nbytes;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"know_files", know_files, METH_VARARGS, NULL},
    {0},
};

int add_channels(PyObject *module) {
    ring_bell_name = PyUnicode_InternFromString("ring_bell");
    memory_name = PyUnicode_InternFromString("memory");
    if (!ring_bell_name || !memory_name || add_messages(module) < 0 ||
        PyModule_AddFunctions(module, functions) < 0)
        return -1;
    return PyModule_AddType(module, &member_type);
}

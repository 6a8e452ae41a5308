/* Opening a sealed object by name or by id. _client/opening.py is the reference.
 *
 * Each function gives None for all but the usual case, and Python then does the work again.
 *
 * The GIL is kept while a file is open, so that no other thread can fork and leave the file held by
 * its child. That takes microseconds: the open does not wait for a lease, and only small files are
 * copied.
 */
#include "native.h"

#include "tensorlib.h"

enum { MUTABLE = 1, SHARED = 8, KNOWN_FLAGS = MUTABLE | TLI_EVICTABLE | SHARED | TLI_CACHED };
enum { FIRST_READ = 512, ROOM = 24 << 10, FAULTED_TOGETHER = 64 << 10, MOST_COPIED = 256 << 10 };
enum { SMALL_PAGE = 4096, POPULATE_WRITE = 23 }; /* where either is wrong, only time is lost */
enum { MOST_AXES = 32 }; /* in NumPy 1 */
#define READ_FLAGS (O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC)

/* The slots of `Opened`, and the other attributes that are read here. */
enum { LINK, MEMORY, INODE, PACKED, SOLE, SLOTS };
enum { DIRECTORY = SLOTS, NAMES, OBJECTS, COPY_ON_WRITE, MANIFEST, WORDS };
static const char *const spellings[WORDS] = {
    "link", "memory", "inode", "packed", "sole",
    "directory", "names", "objects", "copy_on_write", "manifest",
};
static PyObject *words[WORDS];
static Py_ssize_t offsets[SLOTS];
static PyTypeObject *attached_type, *copied_type;
static PyObject *numpy_dtype, *dtypes[TL_FLOAT8_E8M0FNU + 1];

/* What is asked for: the entry `key` of the folder of names or of objects. */
typedef struct {
    PyObject *link, *directory;
    int folder;
    const char *key;
    size_t key_size;
    bool is_copy;
    long owner; /* of the file, or -1 for anyone */
} Request;

/* A file that is open, and its checked header. */
typedef struct {
    int fd;
    const char *path;
    struct stat found;
    tli_header header;
    const uint8_t *bytes; /* from its first to the end of its header */
} File;

/* Write a path into PATH_MAX bytes. False if it is too long, or with an exception. */
static bool make_path(char *out, PyObject *directory, int folder, const char *key, size_t key_size) {
    PyObject *start = PyObject_GetAttr(directory, words[folder]);
    bool fits = start && PyBytes_Check(start) && PyBytes_GET_SIZE(start) + key_size < PATH_MAX;
    if (fits) {
        memcpy(out, PyBytes_AS_STRING(start), PyBytes_GET_SIZE(start));
        out += PyBytes_GET_SIZE(start);
        for (size_t i = 0; i < key_size; i++) out[i] = key[i] == '/' ? '\x1f' : key[i];
        out[key_size] = 0;
    }
    Py_XDECREF(start);
    return fits;
}

/* Eight bytes at a time, as `tli_crc32` would take a twentieth of a get. Row n of the table has
 * the remainder of each byte when n zeros follow it. */
static uint32_t remainders[8][256];

static void make_remainders(void) {
    for (uint32_t byte = 0; byte < 256; byte++)
        for (uint32_t bit = 0, crc = byte; bit < 64; bit++)
            remainders[bit / 8][byte] = crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
}

static uint32_t crc32(const uint8_t *bytes, size_t size) {
    uint32_t crc = ~0u;
    for (uint64_t word; size >= 8; bytes += 8, size -= 8) {
        memcpy(&word, bytes, 8);
        word ^= crc, crc = 0;
        for (int i = 0; i < 8; i++) crc ^= remainders[7 - i][word >> 8 * i & 255];
    }
    while (size--) crc = crc >> 8 ^ remainders[0][(crc ^ *bytes++) & 255];
    return ~crc;
}

/* Take the header from the first `size` bytes of a file, if all that it says is usual and sound. */
static bool take_header(File *file, const uint8_t *bytes, ssize_t size) {
    tli_header *header = &file->header;
    if (size < TLI_PREFIX_BYTES) return false;
    memcpy(header, bytes, TLI_PREFIX_BYTES);
    file->bytes = bytes;
    size_t end = tli_header_size(header);
    return end <= (size_t)size && !(header->flags & ~KNOWN_FLAGS) &&
           !tli_check_header(header, (uint64_t)file->found.st_size, false) &&
           crc32(bytes + 16, end - 16) == header->checksum;
}

static bool read_header(File *file, uint8_t *room) {
    ssize_t size = pread(file->fd, room, FIRST_READ, 0);
    if (size == FIRST_READ) {
        memcpy(&file->header, room, TLI_PREFIX_BYTES);
        size_t end = tli_header_size(&file->header);
        if (end > FIRST_READ && end <= ROOM) size = pread(file->fd, room, end, 0);
    }
    return take_header(file, room, size);
}

/* A name that equals the header's is also a valid one. */
static bool is_wanted(const File *file, const Request *request) {
    const tli_header *header = &file->header;
    if (request->folder == NAMES)
        return header->name_size == request->key_size &&
               !memcmp(file->bytes + TLI_PREFIX_BYTES, request->key, request->key_size) &&
               !(header->expires > 0 && header->expires <= tli_clock(CLOCK_REALTIME));
    if (request->owner >= 0 && file->found.st_uid != request->owner) return false;
    for (size_t i = 0; i < 32; i++)
        if (request->key[i] != "0123456789abcdef"[header->id[i / 2] >> (i % 2 ? 0 : 4) & 15])
            return false;
    return true;
}

/* Between the look-up and the open the file may have been freed and reused. Now that it is open it
 * cannot be, so the path is checked before anything that is read from it counts. */
static bool is_in_place(File *file) {
    struct stat now;
    if (fstat(file->fd, &file->found)) return false;
    return file->found.st_size <= TLI_SMALL || (!stat(file->path, &now) && now.st_ino == file->found.st_ino);
}

/* These two give `memory`. NULL, with or without an exception, if they cannot. */

static PyObject *map(File *file, const Request *request, uint8_t *room) {
    PyObject *setting = PyObject_GetAttr(request->directory, words[COPY_ON_WRITE]);
    int copy_on_write = setting ? PyObject_IsTrue(setting) : -1;
    Py_XDECREF(setting);
    if (copy_on_write < 0 || !is_in_place(file)) return NULL;
    /* The fault that reads a small file's header maps its data too, which spares a call. */
    off_t size = file->found.st_size;
    bool is_small = size <= FAULTED_TOGETHER;
    if (!is_small && !(read_header(file, room) && is_wanted(file, request))) return NULL;
    PyObject *memory = map_private(file->fd, (size_t)size, copy_on_write);
    if (memory && is_small &&
        !(take_header(file, PyArray_DATA((PyArrayObject *)memory), size) && is_wanted(file, request)))
        Py_CLEAR(memory);
    /* The service learns from a read, and not from a fault, that a cached copy is in use. */
    if (memory && is_small && file->header.flags & TLI_CACHED && pread(file->fd, room, 1, 0) != 1)
        Py_CLEAR(memory);
    return memory;
}

/* One call costs less than a fault for each page. The block that was used last has its pages. */
static void populate(uint8_t *bytes, size_t size) {
    static uint8_t *last;
    size_t lead = (uintptr_t)bytes % SMALL_PAGE;
    if (size > 3 * SMALL_PAGE && bytes != last) madvise(bytes - lead, lead + size, POPULATE_WRITE);
    last = bytes;
}

/* One read takes all of a small file and so tells its size, which spares a call. */
static PyObject *copy(File *file, const Request *request, uint8_t *room) {
    _Static_assert((int)ROOM <= (int)TLI_SMALL, "a file that fits is never reused");
    ssize_t got = pread(file->fd, room, ROOM, 0);
    file->found.st_size = got, file->found.st_ino = 0;
    bool is_sound = got < ROOM ? take_header(file, room, got) : is_in_place(file) && read_header(file, room);
    if (!is_sound || !is_wanted(file, request) || file->header.data_size > MOST_COPIED) return NULL;
    npy_intp size = (npy_intp)file->header.data_size;
    off_t start = (off_t)tli_aligned(tli_header_size(&file->header));
    PyObject *owner = PyBytes_FromStringAndSize(NULL, size + 63), *memory = NULL;
    if (!owner) return NULL;
    uint8_t *data = (uint8_t *)PyBytes_AS_STRING(owner);
    data += -(uintptr_t)data % 64; /* which every framework can share */
    populate(data, (size_t)size);
    if (got < ROOM) memcpy(data, room + start, (size_t)size);
    if (got < ROOM || pread(file->fd, data, (size_t)size, start) == size) {
        PyArray_Descr *byte = PyArray_DescrFromType(NPY_UINT8);
        memory = array_over(owner, data, byte, 1, &size, NULL, NPY_ARRAY_WRITEABLE);
        Py_DECREF(byte);
    }
    Py_DECREF(owner);
    return memory;
}

/* The array of a checked layout. Its base is not `memory`, for the reason that memory.py gives. */
static PyObject *array_in(PyObject *memory, char *start, PyArray_Descr *dtype, npy_intp itemsize,
                          const tli_layout *layout) {
    npy_intp shape[MOST_AXES], strides[MOST_AXES];
    for (int i = 0; i < layout->ndim; i++)
        shape[i] = layout->shape[i], strides[i] = layout->strides[i] * itemsize;
    PyArrayObject *bytes = (PyArrayObject *)memory;
    return array_over(PyArray_BASE(bytes), start + layout->offset * itemsize, dtype, layout->ndim,
                      shape, strides, PyArray_FLAGS(bytes) & NPY_ARRAY_WRITEABLE);
}

/* The object's array if it is one tensor that has elements, and else None. Python alone judges a
 * manifest that has anything but the usual fields. */
static PyObject *sole_array(const File *file, PyObject *memory, bool is_copy) {
    const tli_header *header = &file->header;
    size_t end = tli_header_size(header);
    tli_reader reader = tli_reader_of(file->bytes + end - header->manifest_size, header->manifest_size);
    tli_manifest manifest = {.data_size = header->data_size};
    tli_entry entry;
    static const uint8_t usual_end[] = {0xA3, 'c', 'p', 'u', 0xC0, 0x80, 0xC0}; /* then None, {}, None */
    uint64_t fields = tli_array(&reader, 4);
    if (fields > 7 || tli_array(&reader, 1) != 1 || tli_peek(reader).number > 4 ||
        tli_read_entry(&reader, &manifest, &entry) || tli_count(&reader) != 0)
        Py_RETURN_NONE;
    tli_expect(&reader, TLI_BIN); /* the metadata */
    if (reader.is_bad || (uint64_t)(reader.end - reader.at) != fields || memcmp(reader.at, usual_end, fields) ||
        !entry.extent || entry.layout.ndim > MOST_AXES)
        Py_RETURN_NONE;
    if (!dtypes[entry.dtype]) {
        PyObject *dtype = PyObject_CallFunction(numpy_dtype, "s", tl_dtype_name(entry.dtype));
        if (!dtype) return NULL;
        Py_XSETREF(dtypes[entry.dtype], dtype);
    }
    char *start = PyArray_BYTES((PyArrayObject *)memory) + (is_copy ? 0 : tli_aligned(end));
    return array_in(memory, start + entry.start, (PyArray_Descr *)dtypes[entry.dtype],
                    (npy_intp)tl_itemsize(entry.dtype), &entry.layout);
}

/* It takes over the reference to `memory`. */
static PyObject *make_source(const File *file, const Request *request, PyObject *memory) {
    PyTypeObject *type = request->is_copy ? copied_type : attached_type;
    PyObject *source = type->tp_alloc(type, 0);
    if (!source) {
        Py_DECREF(memory);
        return NULL;
    }
    *slot_at(source, offsets[LINK]) = Py_NewRef(request->link);
    *slot_at(source, offsets[MEMORY]) = memory;
    PyObject **inode = slot_at(source, offsets[INODE]), **packed = slot_at(source, offsets[PACKED]);
    PyObject **sole = slot_at(source, offsets[SOLE]), *manifest = NULL;
    Py_ssize_t end = (Py_ssize_t)tli_header_size(&file->header);
    /* Python decodes any other manifest now, so that a damaged one raises now. */
    if (!(*inode = PyLong_FromUnsignedLongLong(file->found.st_ino)) ||
        !(*packed = PyBytes_FromStringAndSize((const char *)file->bytes, end)) ||
        !(*sole = sole_array(file, memory, request->is_copy)) ||
        (*sole == Py_None && !(manifest = PyObject_GetAttr(source, words[MANIFEST]))))
        Py_CLEAR(source);
    Py_XDECREF(manifest);
    return source;
}

/* As `Directory.mark_read`. False only with an exception. */
static bool mark_read(const File *file, const Request *request, char *path) {
    const char *name = (const char *)file->bytes + TLI_PREFIX_BYTES;
    if (!make_path(path, request->directory, NAMES, name, file->header.name_size))
        return !PyErr_Occurred();
    int fd = open(path, READ_FLAGS);
    if (fd >= 0) close(fd);
    return true;
}

static PyObject *open_source(Request request) {
    char path[PATH_MAX];
    uint8_t room[ROOM];
    File file = {.path = path};
    PyObject *memory = NULL, *source = NULL;
    if (!(request.directory = PyObject_GetAttr(request.link, words[DIRECTORY]))) return NULL;
    if (make_path(path, request.directory, request.folder, request.key, request.key_size) &&
        (file.fd = open(path, READ_FLAGS)) >= 0) {
        memory = (request.is_copy ? copy : map)(&file, &request, room);
        close(file.fd);
    }
    if (memory) source = make_source(&file, &request, memory);
    if (source && request.folder == OBJECTS &&
        (file.header.flags & (TLI_EVICTABLE | TLI_CACHED)) == TLI_EVICTABLE &&
        !mark_read(&file, &request, path))
        Py_CLEAR(source);
    Py_DECREF(request.directory);
    return source || PyErr_Occurred() ? source : Py_NewRef(Py_None);
}

static bool has_count(Py_ssize_t count, Py_ssize_t expected) {
    if (count != expected) PyErr_Format(PyExc_TypeError, "%zd arguments are needed", expected);
    return count == expected;
}

/* open_name(link, name, copy): an Attached or a Copied, or None. */
static PyObject *open_name(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!has_count(count, 3)) return NULL;
    Py_ssize_t size = 0;
    const char *name = PyUnicode_AsUTF8AndSize(args[1], &size);
    if (!name) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    int is_copy = PyObject_IsTrue(args[2]);
    if (is_copy < 0) return NULL;
    return open_source((Request){args[0], NULL, NAMES, name, (size_t)size, is_copy, -1});
}

/* open_id(link, id, owner): an Attached, or None. */
static PyObject *open_id(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!has_count(count, 3)) return NULL;
    long owner = args[2] == Py_None ? -1 : PyLong_AsLong(args[2]);
    if (owner == -1 && PyErr_Occurred()) return NULL;
    Py_ssize_t size = 0;
    const char *id = PyUnicode_AsUTF8AndSize(args[1], &size);
    if (!id) PyErr_Clear();
    if (!id || size != 32) Py_RETURN_NONE;
    return open_source((Request){args[0], NULL, OBJECTS, id, 32, false, owner});
}

static bool take_integer(PyObject *item, int64_t *out) {
    int overflow = 1;
    if (PyLong_CheckExact(item)) *out = PyLong_AsLongLongAndOverflow(item, &overflow);
    return !overflow && *out != INT64_MIN;
}

static bool is_tuple(PyObject *item, Py_ssize_t size) {
    return PyTuple_Check(item) && PyTuple_GET_SIZE(item) == size;
}

/* A handle's view is untrusted. True if it has elements, and they all lie within an array. */
static bool take_view(PyObject *view, PyArrayObject *whole, tli_layout *out) {
    if (!is_tuple(view, 3) || !PyTuple_Check(PyTuple_GET_ITEM(view, 0))) return false;
    PyObject *shape = PyTuple_GET_ITEM(view, 0), *strides = PyTuple_GET_ITEM(view, 1);
    Py_ssize_t ndim = PyTuple_GET_SIZE(shape);
    if (ndim > MOST_AXES || !is_tuple(strides, ndim)) return false;
    out->ndim = (int)ndim;
    int64_t itemsize = PyArray_ITEMSIZE(whole), span[2];
    for (int i = 0; i < out->ndim; i++)
        if (!take_integer(PyTuple_GET_ITEM(shape, i), &out->shape[i]) || out->shape[i] < 1 ||
            !take_integer(PyTuple_GET_ITEM(strides, i), &out->strides[i]) ||
            llabs(out->strides[i]) > INT64_MAX / itemsize)
            return false;
    return take_integer(PyTuple_GET_ITEM(view, 2), &out->offset) &&
           tli_fits(out, (size_t)itemsize, PyArray_NBYTES(whole), span);
}

/* load(source, path, member, view): the Tensor at a place in a source that is one, or None. */
static PyObject *load(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!has_count(count, 4)) return NULL;
    PyObject *source = args[0], *view = args[3];
    int64_t member = 0;
    if ((!Py_IS_TYPE(source, attached_type) && !Py_IS_TYPE(source, copied_type)) ||
        !is_tuple(args[1], 0) || (args[2] != Py_None && (!take_integer(args[2], &member) || member)))
        Py_RETURN_NONE;
    PyObject *sole = *slot_at(source, offsets[SOLE]), *memory = *slot_at(source, offsets[MEMORY]);
    if (!sole || sole == Py_None) Py_RETURN_NONE;
    PyArrayObject *whole = (PyArrayObject *)sole;
    tli_layout layout;
    if (view != Py_None && !take_view(view, whole, &layout)) Py_RETURN_NONE;
    char *first = PyArray_BYTES(whole);
    PyObject *array = view == Py_None ? Py_NewRef(sole)
        : array_in(memory, first, PyArray_DESCR(whole), PyArray_ITEMSIZE(whole), &layout);
    if (!array) return NULL;
    PyObject *start = PyLong_FromSsize_t(first - PyArray_BYTES((PyArrayObject *)memory));
    PyObject *zero = PyLong_FromLong(0); /* which is never allocated */
    PyObject *tensor = start ? make_tensor(source, zero, start, Py_None, memory, array) : NULL;
    Py_DECREF(zero);
    Py_XDECREF(start);
    Py_DECREF(array);
    return tensor;
}

/* know_sources(Attached, Copied, numpy_dtype), before any other call. */
static PyObject *know_sources(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!has_count(count, 3)) return NULL;
    for (int i = 0; i < WORDS; i++)
        if (!(words[i] = PyUnicode_InternFromString(spellings[i]))) return NULL;
    for (int i = 0; i < SLOTS; i++) /* both classes inherit them */
        if ((offsets[i] = slot_offset(args[0], spellings[i])) < 0) return NULL;
    Py_XSETREF(attached_type, (PyTypeObject *)Py_NewRef(args[0]));
    Py_XSETREF(copied_type, (PyTypeObject *)Py_NewRef(args[1]));
    Py_XSETREF(numpy_dtype, Py_NewRef(args[2]));
    Py_RETURN_NONE;
}

#define FAST(function) {#function, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
static PyMethodDef functions[] = {FAST(know_sources), FAST(load), FAST(open_id), FAST(open_name), {0}};

int add_reads(PyObject *module) {
    make_remainders();
    if (add_mappings(module) < 0 || add_tensors(module) < 0) return -1;
    return PyModule_AddFunctions(module, functions);
}

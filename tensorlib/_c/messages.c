/* Messages of arrays and flat dicts. _client/channels/messages.py is the reference. */
#include "messages.h"

enum { HEADER, MANIFEST, TENSOR, FORM_SLOTS };
enum { TREE, ENTRIES, MANIFEST_SLOTS = 4 };
static const char *const manifest_slots[MANIFEST_SLOTS] = {"tree", "entries", "device", "tables"};
static Py_ssize_t in_form[FORM_SLOTS], in_manifest[MANIFEST_SLOTS], header_at, manifest_at, memory_at;
static PyTypeObject *message_type;
static PyObject *name_of, *encode_metadata, *form_of, *unchecked, *header_of, *extension_type;
static PyObject *damaged, *root_name, *data_name, *code_name;
static PyArray_Descr *byte_type;

/* ---- MessagePack, in the shortest forms, as msgspec writes them ---- */

static void put(Encoded *to, const void *bytes, size_t size) {
    if (to->manifest_size <= MANIFEST_BYTES && size <= MANIFEST_BYTES - to->manifest_size) {
        memcpy(to->manifest + to->manifest_size, bytes, size);
        to->manifest_size += size;
    } else {
        to->manifest_size = MANIFEST_BYTES + 1;
    }
}

static void put_tagged(Encoded *to, unsigned tag, uint64_t value, int width) {
    unsigned char bytes[9] = {(unsigned char)tag};
    for (int i = width; i > 0; i--, value >>= 8) bytes[i] = (unsigned char)value;
    put(to, bytes, 1 + (size_t)width);
}

static void put_tag(Encoded *to, unsigned tag) { put(to, &(unsigned char){(unsigned char)tag}, 1); }

static void put_count(Encoded *to, uint64_t count) {
    int log = count >> 32 ? 3 : count >> 16 ? 2 : count >> 8 ? 1 : 0;
    if (count < 128) put_tag(to, (unsigned)count);
    else put_tagged(to, 0xCC + (unsigned)log, count, 1 << log);
}

static void put_array(Encoded *to, int length) {
    if (length < 16) put_tag(to, 0x90 + (unsigned)length);
    else put_tagged(to, 0xDC, (uint64_t)length, 2);
}

/* `tag` is that of the form with a length of one byte. Two bytes are enough for all that fits. */
static void put_bytes(Encoded *to, unsigned tag, const char *bytes, Py_ssize_t size) {
    if (tag == 0xD9 && size < 32) put_tag(to, 0xA0 + (unsigned)size);
    else put_tagged(to, tag + (size > 255), (uint64_t)size, 1 + (size > 255));
    put(to, bytes, (size_t)size);
}

static int put_text(Encoded *to, PyObject *text) {
    Py_ssize_t size;
    if (PyUnicode_GET_LENGTH(text) > MANIFEST_BYTES) return 0;
    const char *bytes = PyUnicode_AsUTF8AndSize(text, &size);
    if (bytes) put_bytes(to, 0xD9, bytes, size);
    else PyErr_Clear(); /* it is not valid Unicode, as Python will say */
    return bytes != NULL;
}

static int put_plain(Encoded *to, PyObject *value) {
    if (PyUnicode_CheckExact(value)) return put_text(to, value);
    if (value == Py_None || PyBool_Check(value)) {
        put_tag(to, value == Py_None ? 0xC0 : value == Py_True ? 0xC3 : 0xC2);
    } else if (PyFloat_CheckExact(value)) {
        uint64_t bits;
        memcpy(&bits, &(double){PyFloat_AS_DOUBLE(value)}, 8);
        put_tagged(to, 0xCB, bits, 8);
    } else if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow || number == LLONG_MIN) return 0;
        unsigned size = number ? (unsigned)(64 - __builtin_clzll(llabs(number))) / 8 + 1 : 1;
        if (size & (size - 1)) put_tagged(to, 0xC7, size, 1);
        else put_tag(to, 0xD4 + (unsigned)__builtin_ctz(size));
        put_tag(to, 1); /* the extension for integers, which are little-endian */
        for (unsigned i = 0; i < size; i++) put_tag(to, (unsigned)((uint64_t)number >> 8 * i));
    } else {
        return 0;
    }
    return 1;
}

/* ---- Sending ---- */

static int put_entry(Encoded *to, int position) {
    static PyObject *last_dtype, *last_name;
    PyArrayObject *array = to->arrays[position];
    if ((PyObject *)PyArray_DESCR(array) != last_dtype) {
        PyObject *dtype = Py_NewRef(PyArray_DESCR(array));
        PyObject *name = PyObject_CallOneArg(name_of, dtype);
        if (!name || name == Py_None || dtype != (PyObject *)PyArray_DESCR(array)) {
            Py_DECREF(dtype);
            Py_XDECREF(name);
            return name ? 0 : -1;
        }
        Py_XSETREF(last_name, name);
        Py_XSETREF(last_dtype, dtype);
    }
    if (!PyArray_ISONESEGMENT(array)) return 0;
    for (int other = 0; other < position; other++) /* they may be tied */
        if (PyArray_DATA(to->arrays[other]) == PyArray_DATA(array)) return 0;
    to->offsets[position] = (to->data_size + 63) & ~(size_t)63;
    to->sizes[position] = (size_t)PyArray_ITEMSIZE(array);
    put_array(to, 4);
    put_text(to, last_name);
    put_array(to, PyArray_NDIM(array));
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        put_count(to, (uint64_t)PyArray_DIM(array, axis));
        to->sizes[position] *= (size_t)PyArray_DIM(array, axis);
    }
    to->data_size = to->offsets[position] + to->sizes[position];
    put_count(to, to->offsets[position]);
    put_tag(to, PyArray_IS_C_CONTIGUOUS(array) ? 0xC2 : 0xC3);
    return 1;
}

/* Naming a dtype may have run Python code, and so another thread may have changed the dict. */
static int put_dict(Encoded *to, PyObject *dict) {
    Py_ssize_t at = 0, size = PyDict_GET_SIZE(dict);
    PyObject *key, *item;
    int position = 0, done = size <= FLAT_MEMBERS;
    if (size < 16) put_tag(to, 0x80 + (unsigned)size);
    else put_tagged(to, 0xDE, (uint64_t)size, 2);
    while (done > 0 && PyDict_Next(dict, &at, &key, &item)) {
        done = PyUnicode_CheckExact(key) ? put_text(to, key) : 0;
        if (position < to->count && item == (PyObject *)to->arrays[position])
            put_count(to, (uint64_t)position++);
        else if (done > 0)
            done = put_plain(to, item);
    }
    return done > 0 ? position == to->count : done;
}

int encode(Encoded *to, PyObject *value, PyObject *metadata) {
    to->count = 0;
    to->data_size = to->manifest_size = 0;
    int is_dict = PyDict_CheckExact(value), done = 1;
    if (is_dict && PyDict_GET_SIZE(value) <= FLAT_MEMBERS) {
        PyObject *item;
        for (Py_ssize_t at = 0; PyDict_Next(value, &at, NULL, &item);)
            if (PyArray_CheckExact(item)) to->arrays[to->count++] = (PyArrayObject *)Py_NewRef(item);
    } else if (PyArray_CheckExact(value)) {
        to->arrays[to->count++] = (PyArrayObject *)Py_NewRef(value);
    } else {
        return 0;
    }
    put_array(to, 6);
    put_array(to, to->count);
    for (int position = 0; done > 0 && position < to->count; position++)
        done = put_entry(to, position);
    if (done > 0 && is_dict) done = put_dict(to, value);
    else put_count(to, 0);
    if (done <= 0) return done;
    if (metadata == Py_None) {
        put_bytes(to, 0xC4, "", 0);
    } else {
        PyObject *json = PyObject_CallOneArg(encode_metadata, metadata);
        if (!json) return -1;
        put_bytes(to, 0xC4, PyBytes_AS_STRING(json), PyBytes_GET_SIZE(json));
        Py_DECREF(json);
    }
    put(to, "\xA3" "cpu" "\xC0\x80", 6); /* the device, no origin, and no state dicts */
    return to->manifest_size <= MANIFEST_BYTES;
}

void copy_data(const Encoded *encoded, unsigned char *to) {
    for (size_t i = 0, end = 0; i < (size_t)encoded->count; i++) {
        size_t offset = encoded->offsets[i];
        if (offset > end) memset(to + end, 0, offset - end);
        if (encoded->sizes[i]) memcpy(to + offset, PyArray_DATA(encoded->arrays[i]), encoded->sizes[i]);
        end = offset + encoded->sizes[i];
    }
}

void forget(Encoded *encoded) {
    while (encoded->count) Py_DECREF(encoded->arrays[--encoded->count]);
}

/* ---- Receiving ---- */

/* Whether a node is sound, given the one in its place in a checked tree. */
static int is_like(PyObject *node, PyObject *old) {
    if (is_plain(node)) return 1;
    if (PyLong_CheckExact(node)) return node == old; /* as small integers are */
    if (!Py_IS_TYPE(node, (PyTypeObject *)extension_type)) return 0;
    PyObject *data = PyObject_GetAttr(node, data_name), *code = PyObject_GetAttr(node, code_name);
    int is_integer = data && code && PyLong_AsLong(code) == 1 && PyObject_Size(data) <= 8;
    Py_XDECREF(data);
    Py_XDECREF(code);
    return is_integer;
}

/* Whether a manifest differs from a checked one only in its metadata and its plain values. */
static int resembles(PyObject *manifest, PyObject *checked) {
    for (int field = ENTRIES; field < MANIFEST_SLOTS; field++) {
        PyObject *new = *slot_at(manifest, in_manifest[field]);
        if (PyObject_RichCompareBool(new, *slot_at(checked, in_manifest[field]), Py_EQ) <= 0) return 0;
    }
    PyObject *tree = *slot_at(manifest, in_manifest[TREE]);
    PyObject *old_tree = *slot_at(checked, in_manifest[TREE]), *key, *node, *old;
    if (!PyDict_CheckExact(tree) || !PyDict_CheckExact(old_tree))
        return PyLong_CheckExact(tree) && tree == old_tree;
    for (Py_ssize_t at = 0, old_at = 0; PyDict_Next(tree, &at, &key, &node);) {
        if (!PyUnicode_CheckExact(key) || !PyDict_Next(old_tree, &old_at, NULL, &old) ||
            !is_like(node, old))
            return 0;
    }
    return 1;
}

/* A form that needs none of the checks of decode_manifest, as `last` has passed them. */
static PyObject *decode_like(PyObject *packed, PyObject *size, PyObject *last) {
    PyObject *manifest = PyObject_CallOneArg(unchecked, packed), *header = NULL, *form = NULL;
    if (!manifest && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear(); /* Python says why */
    if (manifest && resembles(manifest, *slot_at(last, in_form[MANIFEST])))
        header = PyObject_CallFunctionObjArgs(header_of, packed, size, NULL);
    if (header) {
        PyObject *fields[] = {header, manifest, *slot_at(last, in_form[TENSOR])};
        form = PyObject_Vectorcall((PyObject *)Py_TYPE(last), fields, 3, NULL);
    }
    Py_XDECREF(manifest);
    Py_XDECREF(header);
    return form;
}

PyObject *decode(PyObject *packed, size_t data_size, PyObject *last) {
    PyObject *size = PyLong_FromSize_t(data_size);
    PyObject *form = size && last ? decode_like(packed, size, last) : NULL;
    if (!form && !PyErr_Occurred()) form = PyObject_CallFunctionObjArgs(form_of, packed, size, NULL);
    Py_XDECREF(size);
    if (!form && PyErr_ExceptionMatches(damaged)) PyErr_Clear();
    return form;
}

int is_tensor(PyObject *form) { return *slot_at(form, in_form[TENSOR]) != Py_None; }

PyObject *new_memory(size_t size) {
    PyObject *owner = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size + 63);
    if (!owner) return NULL;
    char *start = PyBytes_AS_STRING(owner);
    start += -(uintptr_t)start % 64;
    PyObject *memory = array_over(owner, start, byte_type, 1, &(npy_intp){(npy_intp)size}, NULL, 0);
    Py_DECREF(owner);
    return memory;
}

/* `found` is Form.tensor. decode_manifest has checked that it fits the memory. */
static PyObject *open_tensor(PyObject *source, PyObject *found, PyObject *memory) {
    PyObject *member = PyTuple_GET_ITEM(found, 0), *start = PyTuple_GET_ITEM(found, 1);
    PyObject *dtype = PyTuple_GET_ITEM(found, 2), *layout = PyTuple_GET_ITEM(found, 3);
    PyObject *lengths = PyTuple_GET_ITEM(found, 4);
    npy_intp shape[64]; /* limits.RANK, which is more than NumPy 1's NPY_MAXDIMS */
    int ndim = (int)PyTuple_GET_SIZE(lengths);
    for (int axis = 0; axis < ndim; axis++)
        shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(lengths, axis));
    PyObject *array = array_over(
        PyArray_BASE((PyArrayObject *)memory),
        PyArray_BYTES((PyArrayObject *)memory) + PyLong_AsSsize_t(start), (PyArray_Descr *)dtype,
        ndim, shape, NULL, PyTuple_GET_ITEM(found, 5) == Py_True ? NPY_ARRAY_F_CONTIGUOUS : 0);
    if (!array) {
        PyErr_Clear(); /* it has more axes than this NumPy allows */
        return NULL;
    }
    PyObject *tensor = make_tensor(source, member, start, layout, memory, array);
    Py_DECREF(array);
    return tensor;
}

PyObject *open_message(PyObject *form, PyObject *memory, int copy_on_write) {
    PyObject *source = message_type->tp_alloc(message_type, 0), *value = NULL;
    if (!source) return NULL;
    *slot_at(source, header_at) = Py_NewRef(*slot_at(form, in_form[HEADER]));
    *slot_at(source, manifest_at) = Py_NewRef(*slot_at(form, in_form[MANIFEST]));
    *slot_at(source, memory_at) = Py_NewRef(memory);
    PyObject *tensor = *slot_at(form, in_form[TENSOR]);
    if (copy_on_write || PyObject_SetAttrString(source, "copy_on_write", Py_False) == 0) {
        value = tensor == Py_None ? PyObject_CallMethodNoArgs(source, root_name)
                                  : open_tensor(source, tensor, memory);
    }
    Py_DECREF(source);
    return value;
}

static PyObject *know_messages(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *message, *form, *manifest, *given;
    if (!PyArg_ParseTuple(args, "OOOO!", &message, &form, &manifest, &PyTuple_Type, &given) ||
        (in_form[HEADER] = slot_offset(form, "header")) < 0 ||
        (in_form[MANIFEST] = slot_offset(form, "manifest")) < 0 ||
        (in_form[TENSOR] = slot_offset(form, "tensor")) < 0 ||
        (header_at = slot_offset(message, "header")) < 0 ||
        (manifest_at = slot_offset(message, "manifest")) < 0 ||
        (memory_at = slot_offset(message, "memory")) < 0)
        return NULL;
    Py_XSETREF(message_type, (PyTypeObject *)Py_NewRef(message));
    for (int field = 0; field < MANIFEST_SLOTS; field++)
        if ((in_manifest[field] = slot_offset(manifest, manifest_slots[field])) < 0) return NULL;
    if (!PyArg_ParseTuple(given, "OOOOOOO", &name_of, &encode_metadata, &form_of, &unchecked,
                          &header_of, &extension_type, &damaged))
        return NULL;
    Py_INCREF(given); /* which keeps those for ever */
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"know_messages", know_messages, METH_VARARGS, NULL},
    {0},
};

int add_messages(PyObject *module) {
    byte_type = PyArray_DescrFromType(NPY_UINT8);
    root_name = PyUnicode_InternFromString("root");
    data_name = PyUnicode_InternFromString("data");
    code_name = PyUnicode_InternFromString("code");
    return root_name && data_name && code_name ? PyModule_AddFunctions(module, functions) : -1;
}

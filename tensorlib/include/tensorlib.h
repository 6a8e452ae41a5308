/* tensorlib.h: a tensorlib store from C11 or C++17, on 64-bit Linux with GCC or Clang.
 *
 * It needs only libc, and there is nothing to link. `tensorlib.get_include()` gives its folder,
 * and docs/guides/c.md is its guide. Names that begin with tl_ or TL_ are public, and are all
 * declared in the first part. Those that begin with tli_ or TLI_ may change in any release.
 *
 * Errors   A call returns TL_OK, which is 0, or a code, and `tl_error` then has the cause and the
 *          remedy. A call that fails sets its `out` to NULL. None aborts or raises a signal.
 * Owners   What comes back in `out` is yours until you pass it to the call that its comment names.
 *          You may do that in any order. No call keeps a pointer that you gave it.
 * Waiting  A timeout is in seconds, from 0 up, or TL_FOREVER. Signals do not end a wait.
 * Threads  Any number of threads may use a store or a value at once. A channel, a subscription,
 *          and the sealing or sending of one value are for one thread at a time.
 * Fork     Stores and values stay valid in the child. Channels, subscriptions and the right to seal
 *          or send stay with the parent: the child gets an error, and may only close them. Every
 *          descriptor is closed in the child, and at exec.
 */
#ifndef TENSORLIB_H
#define TENSORLIB_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef TLI_RING_ONLY /* which Python's extension defines, as Python makes its system calls */

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#if !defined __linux__ || !defined __LP64__ || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "tensorlib.h needs 64-bit, little-endian Linux"
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* =================================================================================================
 * The interface
 * ============================================================================================== */

/* Each code but the last is the Python error of the same name. */
typedef int tl_status;
enum {
    TL_OK,
    TL_NOT_FOUND,           /* no such name, member or channel, or that version is gone */
    TL_ALREADY_EXISTS,      /* the name is taken, and `if_absent` was set */
    TL_VERSION_CONFLICT,    /* the name is not at `if_version` */
    TL_STORE_FULL,          /* no room, even after evicting and spilling */
    TL_BUSY,                /* something is in the way for now, so try again later */
    TL_SERVICE_UNAVAILABLE, /* there is no store, or no service answered in time */
    TL_ACCESS_DENIED,       /* this user may not read the store, or may not write to it */
    TL_DAMAGED,             /* stored bytes fail their checks, or are newer than this header */
    TL_INVALID_INPUT,       /* an argument is malformed, or the call does not apply */
    TL_LIMIT_EXCEEDED,      /* past a limit of tensorlib or of this process */
    TL_UNSUPPORTED_TYPE,    /* a kind of value that C does not read, or cannot store */
    TL_QUEUE_EMPTY,         /* no message came in time */
    TL_QUEUE_FULL,          /* the channel had no room in time */
    TL_END_OF_STREAM,       /* the channel was finished */
    TL_SYSTEM_ERROR         /* a system call failed for any other reason */
};

#define TL_FOREVER 1e18

/* The message of this thread's last failure, as one line of UTF-8. Its next call may change it. */
static inline const char *tl_error(void);

/* ---- Values ---------------------------------------------------------------------------------- */

typedef enum tl_dtype {
    TL_BOOL = 1, TL_INT8, TL_INT16, TL_INT32, TL_INT64, TL_UINT8, TL_UINT16, TL_UINT32, TL_UINT64,
    TL_FLOAT16, TL_FLOAT32, TL_FLOAT64, TL_COMPLEX64, TL_COMPLEX128, TL_BFLOAT16,
    TL_FLOAT8_E3M4, TL_FLOAT8_E4M3, TL_FLOAT8_E4M3B11FNUZ, TL_FLOAT8_E4M3FN, TL_FLOAT8_E4M3FNUZ,
    TL_FLOAT8_E5M2, TL_FLOAT8_E5M2FNUZ, TL_FLOAT8_E8M0FNU
} tl_dtype;

/* A dtype's name in Python, and the bytes of one element. NULL and 0 if it is not a dtype. */
static inline const char *tl_dtype_name(tl_dtype dtype);
static inline size_t tl_itemsize(tl_dtype dtype);

/* Where a tensor's elements lie. It owns nothing.
 *
 * The calls that write take an array of these. One with no key is a tensor, and any number with
 * keys are the members of a bundle. A column-major tensor stays so, and all others become
 * row-major. */
typedef struct tl_tensor {
    void *data; /* the element at index zero */
    tl_dtype dtype;
    int ndim;
    const int64_t *shape;
    const int64_t *strides; /* in elements, and of any sign. You may pass NULL for row-major */
    const char *key;        /* only for writing a bundle */
} tl_tensor;

/* A dict or a list is a TL_BUNDLE. The kinds after that occur only as members. */
typedef enum tl_kind {
    TL_TENSOR,
    TL_BUNDLE,
    TL_INTEGER,
    TL_REAL,
    TL_BOOLEAN,
    TL_TEXT,
    TL_NONE
} tl_kind;

/* A stored object or a message, or a part of one. Only the library makes these, or changes them.
 *
 * A value and all that it points to stay valid and unchanged until `tl_release`, whatever happens
 * to its name, its store, the service or the value that it came from. It is for reading, unless it
 * is an open draft or loan. A stray write to its elements reaches no other process. Only a tensor
 * that was put as mutable shows the writes of others.
 */
typedef struct tl_value {
    tl_kind kind;
    uint64_t version;        /* 0 for a message or an open draft */
    const char *metadata;    /* of the whole object, as the text of a JSON object */
    tl_tensor tensor;        /* TL_TENSOR. Its strides are never NULL */
    size_t count;            /* TL_BUNDLE: its members. TL_TEXT: its bytes */
    const char *const *keys; /* TL_BUNDLE. Integer keys and a list's positions are in decimal */
    int64_t integer;         /* TL_INTEGER and TL_BOOLEAN */
    double real;             /* TL_REAL */
    const char *text;        /* TL_TEXT, in UTF-8 */
} tl_value;

/* Let go of a value. A draft that was not sealed, or a loan that was not sent, is discarded. Like
 * every call that closes something, it takes NULL, never waits, and leaves `tl_error` as it is. */
static inline void tl_release(tl_value *value);

/* A bundle's member, by keys that are joined with dots as in "layers.0.weight", or by its position
 * in `keys`. A column or a pickled object gives TL_UNSUPPORTED_TYPE. Pass it to `tl_release`. */
static inline tl_status tl_member(const tl_value *bundle, const char *keys, tl_value **out);
static inline tl_status tl_member_at(const tl_value *bundle, size_t position, tl_value **out);

/* A view by one of NumPy's basic indexes, such as "1:10:2, ..., -1". Pass it to `tl_release`. */
static inline tl_status tl_slice(const tl_value *tensor, const char *index, tl_value **out);

/* DLPack's own type. Include dlpack.h, before or after this header, to use its fields. */
struct DLManagedTensorVersioned;

/* A tensor for any consumer of DLPack 1, with no copy. It holds the memory until its deleter is
 * called, once and on any thread. It is flagged read-only unless it is of an open draft or loan. */
static inline tl_status tl_to_dlpack(const tl_value *tensor, struct DLManagedTensorVersioned **out);

/* Describe any producer's tensor, to put or send it. `out` borrows from it, and it is still
 * yours. */
static inline tl_status tl_from_dlpack(const struct DLManagedTensorVersioned *from, tl_tensor *out);

/* ---- Stores ---------------------------------------------------------------------------------- */

typedef struct tl_store tl_store;

/* Zeros, or NULL for all of it, are the defaults. */
typedef struct tl_settings {
    double timeout;     /* how long a call waits for a service that is away; by default 10 s */
    bool map_read_only; /* a stray write is then SIGSEGV, but `mlockall` copies nothing */
} tl_settings;

/* Open the store in a directory. With NULL that is $TENSORLIB_STORE, or else
 * /dev/shm/tensorlib-UID. It needs no service. Pass it to `tl_close` once no other thread is using
 * it. */
static inline tl_status tl_open(const char *path, const tl_settings *settings, tl_store **out);
static inline void tl_close(tl_store *store);

/* The current version of a name, with no copy, waiting up to `timeout` for the name to appear. It
 * needs the service only to wait, or if the object was spilled. Pass it to `tl_release`. */
static inline tl_status tl_get(tl_store *store, const char *name, double timeout, tl_value **out);

/* What the text of a handle names, if this store has it. A view of another process's open draft is
 * writable: release it before that process seals. Pass it to `tl_release`. */
static inline tl_status tl_attach(tl_store *store, const char *handle, tl_value **out);

/* Zeros, or NULL for all of it, are the defaults. */
typedef struct tl_options {
    const char *metadata; /* the text of a JSON object */
    bool if_absent;       /* refuse a name that is taken */
    uint64_t if_version;  /* refuse unless the name is at this version */
    double ttl;           /* remove the name after so many seconds */
    bool evictable;       /* let a full store drop it */
} tl_options;

/* Copy `count` tensors into the store as a name's new version, whose number goes to `version`
 * unless that is NULL. It takes effect at most once, even if the service restarts meanwhile. */
static inline tl_status tl_put(tl_store *store, const char *name, const tl_tensor *tensors,
                               size_t count, const tl_options *options, uint64_t *version);

/* A draft of zeros to fill in place, shaped like `tensors`, whose `data` is not read. Nobody can
 * get it until `tl_seal`. Sealed or not, pass it to `tl_release`. */
static inline tl_status tl_create(tl_store *store, const char *name, const tl_tensor *tensors,
                                  size_t count, const tl_options *options, tl_value **out);

/* Publish a draft and set its `version`. Its pointers stay valid, but writes no longer reach the
 * store. If it is refused, the draft stays open. After TL_SERVICE_UNAVAILABLE, write no more and
 * call it again: nothing is published twice. If a child that was forked since `tl_create` is still
 * running, this takes a quarter of a second and seals a copy. */
static inline tl_status tl_seal(tl_value *draft);

/* ---- Channels -------------------------------------------------------------------------------- */

typedef struct tl_channel tl_channel;
typedef struct tl_subscription tl_subscription;

/* Open a channel, first making it if there is none. A `depth` of 0 takes any, and makes one of 8.
 * A user who may only read the store can only subscribe. Pass it to `tl_channel_close`. */
static inline tl_status tl_channel_open(tl_store *store, const char *name, unsigned depth,
                                        tl_channel **out);
static inline void tl_channel_close(tl_channel *channel);

/* Copy `count` tensors into a message, waiting up to `timeout` for room. `metadata` is the text of
 * a JSON object, or NULL. If it fails, nothing was sent. */
static inline tl_status tl_send(tl_channel *channel, const tl_tensor *tensors, size_t count,
                                const char *metadata, double timeout);

/* The memory of a message to fill in place, shaped like `tensors`, whose `data` is not read. It may
 * hold an earlier message's bytes. It waits for room. Sent or not, pass it to `tl_release`. */
static inline tl_status tl_loan(tl_channel *channel, const tl_tensor *tensors, size_t count,
                                double timeout, tl_value **out);

/* Send a loan with no copy, unless the process has forked since it began. Its pointers stay valid,
 * but writes no longer reach the message. If it fails, nothing was sent and the loan stays open. */
static inline tl_status tl_send_loan(tl_channel *channel, tl_value *loan, const char *metadata,
                                     double timeout);

/* Wait until there are so many subscribers, so that none misses the start. TL_BUSY if too few. */
static inline tl_status tl_wait_for_subscribers(tl_channel *channel, unsigned count,
                                                double timeout);

/* End the stream for all senders. Subscribers get what was sent, and then TL_END_OF_STREAM. */
static inline tl_status tl_finish(tl_channel *channel);

typedef enum tl_delivery {
    TL_LOSSLESS, /* every message; senders wait for it */
    TL_LOSSY,    /* it loses those that are more than the depth behind */
    TL_NEWEST    /* lossy, and each `tl_receive` skips to the last message */
} tl_delivery;

/* Begin to receive what is sent from now on. Pass it to `tl_subscription_close`. */
static inline tl_status tl_subscribe(tl_channel *channel, tl_delivery delivery,
                                     tl_subscription **out);

/* Likewise, as one of the workers who share the messages of a named subscription, which outlives
 * them. It drops a message after `max_attempts` claims; 0 leaves that as it is, at first 3. */
static inline tl_status tl_subscribe_named(tl_channel *channel, const char *name,
                                           unsigned max_attempts, tl_subscription **out);
static inline void tl_subscription_close(tl_subscription *subscription);

/* The next message, waiting up to `timeout` for one. Pass it to `tl_release`. After TL_DAMAGED or
 * TL_UNSUPPORTED_TYPE that message is skipped, and after any other error it is still the next. */
static inline tl_status tl_receive(tl_subscription *subscription, double timeout, tl_value **out);

/* As `tl_receive`, for a named subscription. The message goes out again, to any of its workers, if
 * this one is closed or dies before `tl_settle`. */
static inline tl_status tl_claim(tl_subscription *subscription, double timeout, tl_value **out);

/* End all of this worker's claims. Unless `is_done`, their messages go out again. */
static inline tl_status tl_settle(tl_subscription *subscription, bool is_done);

/* How many messages a lossy subscription has lost or skipped, or a named one has dropped. */
static inline uint64_t tl_missed(const tl_subscription *subscription);

#endif /* TLI_RING_ONLY */

/* =================================================================================================
 * Private from here on. A channel's ring
 *
 * The steps on the shared file, as docs/internals/channels.md gives them. Nothing here waits or
 * makes a system call. Other processes write to the file, so each value is loaded once, and is
 * checked before it is used as a size or a position. The atomics are the compiler's built-in ones,
 * which have C11's memory model and also exist in C++17.
 * ============================================================================================== */

/* Positions, in bytes. */
enum {
    TLI_RING_FORMAT = 1,
    TLI_MEMBERS = 256, TLI_BLOCKS = 32, TLI_CLAIMS = 128,
    /* in the file */
    TLI_AT_FORMAT = 8, TLI_AT_DEPTH = 16, TLI_AT_USED = 24, TLI_AT_FINISHED = 32,
    TLI_AT_DELETED = 40, TLI_AT_HEAD = 64, TLI_AT_NAME = 128, TLI_AT_FOR_MESSAGE = 512,
    TLI_AT_FOR_ROOM = 768, TLI_AT_LOCKS = 1024, TLI_AT_ENTRIES = 1280, TLI_AT_BLOCKS = 17664,
    TLI_AT_SLOTS = 93440,
    /* in an entry */
    TLI_ENTRY_ID = 0, TLI_ENTRY_KIND = 8, TLI_ENTRY_CURSOR = 16, TLI_ENTRY_PID = 24,
    TLI_ENTRY_BLOCK = 32, TLI_ENTRY_POSITION = 40, TLI_ENTRY_MISSED = 48, TLI_ENTRY_REPORTER = 56,
    TLI_ENTRY_BYTES = 64,
    /* in a block */
    TLI_BLOCK_ATTEMPTS = 256, TLI_BLOCK_DROPPED = 264, TLI_BLOCK_OWNERS = 320,
    TLI_BLOCK_PINS = 1344, TLI_BLOCK_BYTES = 2368,
    /* in a slot */
    TLI_SLOT_NUMBER = 0, TLI_SLOT_FILE = 8, TLI_SLOT_DATA = 16, TLI_SLOT_MANIFEST = 24,
    TLI_SLOT_ATTEMPTS = 32, TLI_SLOT_BODY = 64, TLI_SLOT_BYTES = 16896,
    TLI_INLINE_BYTES = TLI_SLOT_BYTES - TLI_SLOT_BODY,
    TLI_MESSAGE_FILE_START = 64
};
enum { TLI_FREE, TLI_SENDER, TLI_LOSSLESS, TLI_LOSSY, TLI_NAMED, TLI_WORKER, TLI_LEFT };
enum { TLI_ASLEEP = 1, TLI_ALWAYS = 2 };
enum { TLI_SENDERS_LOCK = 1, TLI_FIRST_BLOCK_LOCK = 2 };

typedef struct {
    unsigned char *bytes; /* the mapping, which the caller owns */
    uint64_t depth;
    uint64_t member; /* this member's id */
    /* For each entry, the id of a member that the caller has found to have ended, or 0. */
    uint64_t ended[TLI_MEMBERS];
} tli_ring;

/* What a slot says of its message. The sizes fit the slot, but a file's size is yet to be seen. */
typedef struct {
    const unsigned char *slot;
    uint64_t number, file, data_size, manifest_size;
    const unsigned char *data;     /* NULL if it is in the file */
    const unsigned char *manifest; /* NULL if it follows the data in the file */
} tli_slot;

static inline uint64_t tli_load(const unsigned char *at) {
    return __atomic_load_n((const uint64_t *)(const void *)at, __ATOMIC_ACQUIRE);
}

static inline void tli_store(unsigned char *at, uint64_t value) {
    __atomic_store_n((uint64_t *)(void *)at, value, __ATOMIC_RELEASE);
}

static inline void tli_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

/* For the body of a loop that watches the ring. */
static inline void tli_relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ __volatile__("yield");
#endif
}

/* Returns 0, or 1 if the ring has a later format, or -1 if it is no ring. */
static inline int tli_ring_open(tli_ring *ring, void *mapping, size_t size, uint64_t member) {
    memset(ring, 0, sizeof *ring);
    ring->bytes = (unsigned char *)mapping;
    ring->member = member;
    if (size < TLI_AT_SLOTS + TLI_SLOT_BYTES) return -1;
    if (tli_load(ring->bytes) != UINT64_C(0x0A0D474E524C5489)) return -1;
    if (tli_load(ring->bytes + TLI_AT_FORMAT) > TLI_RING_FORMAT) return 1;
    ring->depth = tli_load(ring->bytes + TLI_AT_DEPTH);
    return ring->depth && ring->depth <= (size - TLI_AT_SLOTS) / TLI_SLOT_BYTES ? 0 : -1;
}

static inline uint64_t tli_ring_head(const tli_ring *ring) {
    return tli_load(ring->bytes + TLI_AT_HEAD);
}

static inline unsigned tli_ring_used(const tli_ring *ring) {
    uint64_t used = tli_load(ring->bytes + TLI_AT_USED);
    return used < TLI_MEMBERS ? (unsigned)used : (unsigned)TLI_MEMBERS;
}

/* By a member's id, or by the entry's number, which is the id's lowest byte. */
static inline unsigned char *tli_ring_entry(const tli_ring *ring, uint64_t member) {
    return ring->bytes + TLI_AT_ENTRIES + (member & 0xFF) * TLI_ENTRY_BYTES;
}

static inline unsigned tli_ring_block_number(const tli_ring *ring, uint64_t named) {
    return (unsigned)(tli_load(tli_ring_entry(ring, named) + TLI_ENTRY_BLOCK) % TLI_BLOCKS);
}

static inline unsigned char *tli_ring_block(const tli_ring *ring, uint64_t named) {
    return ring->bytes + TLI_AT_BLOCKS + tli_ring_block_number(ring, named) * TLI_BLOCK_BYTES;
}

static inline unsigned char *tli_ring_slot(const tli_ring *ring, uint64_t number) {
    return ring->bytes + TLI_AT_SLOTS + number % ring->depth * TLI_SLOT_BYTES;
}

static inline int tli_ring_has_ended(const tli_ring *ring, unsigned entry) {
    return ring->ended[entry] && ring->ended[entry] == tli_load(tli_ring_entry(ring, entry));
}

/* Set this member's byte in one of the three tables of flags. */
static inline void tli_ring_flag(const tli_ring *ring, int table, unsigned char value) {
    __atomic_store_n(ring->bytes + table + (ring->member & 0xFF), value, __ATOMIC_RELEASE);
}

/* The entry of another member that has a lock or is trying for it, or -1. */
static inline int tli_ring_rival(const tli_ring *ring, unsigned char lock) {
    for (unsigned entry = 0, used = tli_ring_used(ring); entry < used; entry++) {
        if (__atomic_load_n(ring->bytes + TLI_AT_LOCKS + entry, __ATOMIC_ACQUIRE) == lock &&
            entry != (ring->member & 0xFF) && !tli_ring_has_ended(ring, entry))
            return (int)entry;
    }
    return -1;
}

/* Returns -1 with the lock taken, or else a rival's entry. If that stays, ask whether its member
 * has ended. The threads of one member must exclude each other first. */
static inline int tli_ring_try_lock(const tli_ring *ring, unsigned char lock) {
    int rival = tli_ring_rival(ring, lock);
    if (rival >= 0) return rival;
    tli_ring_flag(ring, TLI_AT_LOCKS, lock);
    tli_fence(); /* so of two that try at once, at least one sees the other */
    rival = tli_ring_rival(ring, lock);
    if (rival >= 0) tli_ring_flag(ring, TLI_AT_LOCKS, 0);
    return rival;
}

static inline void tli_ring_unlock(const tli_ring *ring) { tli_ring_flag(ring, TLI_AT_LOCKS, 0); }

/* The first message that a subscription still waits for. There is room below this plus the depth.
 * The head is read first, as a subscription that begins after that starts no earlier. */
static inline uint64_t tli_ring_oldest_unread(const tli_ring *ring) {
    uint64_t oldest = tli_ring_head(ring);
    for (unsigned entry = 0, used = tli_ring_used(ring); entry < used; entry++) {
        const unsigned char *at = tli_ring_entry(ring, entry);
        uint64_t cursor = tli_load(at + TLI_ENTRY_CURSOR), kind = tli_load(at + TLI_ENTRY_KIND);
        if (cursor < oldest && (kind == TLI_LOSSLESS || kind == TLI_NAMED) &&
            !tli_ring_has_ended(ring, entry))
            oldest = cursor;
    }
    return oldest;
}

/* Whether an unread slot or a claim names a message file. Slots are read before claims, since a
 * message moves from one to the other. */
static inline int tli_ring_needs(const tli_ring *ring, uint64_t file) {
    uint64_t head = tli_ring_head(ring), unread = head - tli_ring_oldest_unread(ring);
    if (unread >> 63) unread = 0; /* the head has moved on, and all before it has been read */
    for (unsigned entry = 0, used = tli_ring_used(ring); entry < used; entry++) {
        /* How far a lossy subscriber has read is not known for sure. */
        if (tli_load(tli_ring_entry(ring, entry) + TLI_ENTRY_KIND) == TLI_LOSSY) unread = head;
    }
    for (uint64_t back = 1; back <= unread && back <= ring->depth; back++) {
        if (tli_load(tli_ring_slot(ring, head - back) + TLI_SLOT_FILE) == file) return 1;
    }
    for (unsigned entry = 0, used = tli_ring_used(ring); entry < used; entry++) {
        if (tli_load(tli_ring_entry(ring, entry) + TLI_ENTRY_KIND) != TLI_NAMED) continue;
        const unsigned char *block = tli_ring_block(ring, entry);
        for (int place = 0; place < TLI_CLAIMS; place++) {
            if (tli_load(block + TLI_BLOCK_OWNERS + 8 * place) &&
                tli_load(block + TLI_BLOCK_PINS + 8 * place) == file)
                return 1;
        }
    }
    return 0;
}

/* Let the inventory see how far a lossy subscriber has come, if it can write to the ring. */
static inline void tli_ring_report(const tli_ring *ring, uint64_t next, uint64_t missed) {
    unsigned char *entry = tli_ring_entry(ring, ring->member);
    tli_store(entry + TLI_ENTRY_POSITION, next);
    tli_store(entry + TLI_ENTRY_MISSED, missed);
}

/* With the senders' lock and room: give the body of the head's slot, for the data and manifest. */
static inline unsigned char *tli_ring_begin(const tli_ring *ring, uint64_t head) {
    unsigned char *slot = tli_ring_slot(ring, head);
    tli_store(slot + TLI_SLOT_NUMBER, 0); /* first, for a lossy subscriber that is reading it */
    __atomic_thread_fence(__ATOMIC_RELEASE);
    return slot + TLI_SLOT_BODY;
}

/* Send what was begun. Then unlock, and ring those that tli_ring_sleeper gives. */
static inline void tli_ring_commit(const tli_ring *ring, uint64_t head, uint64_t file,
                                   uint64_t data_size, uint64_t manifest_size) {
    unsigned char *slot = tli_ring_slot(ring, head);
    tli_store(slot + TLI_SLOT_FILE, file);
    tli_store(slot + TLI_SLOT_DATA, data_size);
    tli_store(slot + TLI_SLOT_MANIFEST, manifest_size);
    tli_store(slot + TLI_SLOT_NUMBER, head + 1);
    tli_store(ring->bytes + TLI_AT_HEAD, head + 1);
}

/* The id of the next member to ring, or 0. `*entry` starts at 0; `table` says what has come. */
static inline uint64_t tli_ring_sleeper(const tli_ring *ring, int table, unsigned *entry) {
    if (!*entry) tli_fence(); /* between the change and the look for those who wait for it */
    for (unsigned used = tli_ring_used(ring); *entry < used;) {
        unsigned char *flag = ring->bytes + table + *entry;
        unsigned char value = __atomic_load_n(flag, __ATOMIC_ACQUIRE);
        const unsigned char *at = tli_ring_entry(ring, (*entry)++);
        if (value == TLI_ASLEEP) __atomic_store_n(flag, 0, __ATOMIC_SEQ_CST);
        uint64_t member = value ? tli_load(at + TLI_ENTRY_ID) : 0;
        if (member) return member;
    }
    return 0;
}

/* Whether a slot still has its message. Ask after copying from it, or after locking its file. */
static inline int tli_slot_is_unchanged(const tli_slot *found) {
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return tli_load(found->slot + TLI_SLOT_NUMBER) == found->number + 1;
}

/* Look at a slot of the ring or of a claims file. Returns 1, or 0 if it does not have that message,
 * or -1 if its sizes are nonsense. */
static inline int tli_slot_read(const unsigned char *slot, uint64_t number, tli_slot *found) {
    found->slot = slot;
    found->number = number;
    if (tli_load(slot + TLI_SLOT_NUMBER) != number + 1) return 0;
    found->file = tli_load(slot + TLI_SLOT_FILE);
    found->data_size = tli_load(slot + TLI_SLOT_DATA);
    found->manifest_size = tli_load(slot + TLI_SLOT_MANIFEST);
    if (!tli_slot_is_unchanged(found)) return 0;
    if (found->data_size >> 62 || found->manifest_size >> 32) return -1;
    uint64_t before = found->file ? 0 : found->data_size;
    int fits = before + found->manifest_size <= TLI_INLINE_BYTES;
    found->data = found->file ? NULL : slot + TLI_SLOT_BODY;
    found->manifest = fits ? slot + TLI_SLOT_BODY + before : NULL;
    return fits || found->file ? 1 : -1;
}

#ifndef TLI_RING_ONLY

/* =================================================================================================
 * The system: errors, time, descriptors and mappings
 * ============================================================================================== */

/* Strict C hides these, and it is too late to ask for them once any system header is included. */
#ifndef __cplusplus
int clock_gettime(clockid_t, struct timespec *);
int nanosleep(const struct timespec *, struct timespec *);
int lstat(const char *, struct stat *);
int madvise(void *, size_t, int);
ssize_t pread(int, void *, size_t, off_t);
ssize_t pwrite(int, const void *, size_t, off_t);
#endif
#ifdef O_PATH
enum { TLI_O_CLOEXEC = O_CLOEXEC, TLI_O_NOFOLLOW = O_NOFOLLOW, TLI_O_PATH = O_PATH };
#else
enum { TLI_O_CLOEXEC = __O_CLOEXEC, TLI_O_NOFOLLOW = __O_NOFOLLOW, TLI_O_PATH = __O_PATH };
#endif
enum { TLI_REALTIME = 0, TLI_MONOTONIC = 1, TLI_DONTFORK = 10, TLI_OFD_SETLK = 37 };
#ifdef __powerpc64__
enum { TLI_ANONYMOUS = 0x20, TLI_NORESERVE = 0x40 };
#else
enum { TLI_ANONYMOUS = 0x20, TLI_NORESERVE = 0x4000 };
#endif

/* The limits of docs/reference/limits.md, and the sizes of docs/internals/format.md. */
#define TLI_RANK 64
#define TLI_NAME_BYTES 200
#define TLI_INDEX_CHARS 4096
#define TLI_HANDLE_CHARS 16384
#define TLI_METADATA_BYTES (1 << 20)
#define TLI_HEADER_BYTES (16 << 20)
#define TLI_TENSORS 100000
#define TLI_NESTING 32
#define TLI_BASES 64
#define TLI_DEPTH 1024
#define TLI_PREFIX_BYTES 80
#define TLI_SMALL (96 << 10)
#define TLI_HUGE_PAGE ((size_t)2 << 20)
#define TLI_PATH_BYTES 4096

/* Outcomes that never leave the library. */
#define TLI_LOST (-1)    /* the service is not there, or went away before it replied */
#define TLI_NOT_YET (-2) /* the channel has no room, or no message */
#define TLI_LOCKED (-3)  /* another member has a lock, which it normally keeps for microseconds */

#define TLI_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TLI_MAX(a, b) ((a) > (b) ? (a) : (b))
#define TLI_FAIL(status, ...) (tli_say(__VA_ARGS__), (tl_status)(status))
#define TLI_TRY(call) do { tl_status failure = (call); if (failure) return failure; } while (0)
#define TLI_NEED(all) \
    do { if (!(all)) return TLI_FAIL(TL_INVALID_INPUT, "%s was given NULL", __func__); } while (0)
#define TLI_CLEAR(out) do { TLI_NEED(out); *(out) = NULL; } while (0)

/* A descriptor that a forked child closes, since it would hold files and locks there and hide its
 * parent's death. While it is open it is in a list, so it must not move. Zeros are a closed one. */
typedef struct tli_fd {
    int number; /* plus one */
    struct tli_fd *next, **back;
} tli_fd;

/* These are weak, so that all the translation units of a program share one of each. */
#define TLI_SHARED __attribute__((weak, visibility("default")))
TLI_SHARED __thread char tli_message[1024];
TLI_SHARED pthread_mutex_t tli_fork_lock = PTHREAD_MUTEX_INITIALIZER; /* nobody forks meanwhile */
TLI_SHARED pthread_once_t tli_once = PTHREAD_ONCE_INIT;
TLI_SHARED tli_fd *tli_descriptors;
TLI_SHARED uint64_t tli_forks;

/* The bytes of the UTF-8 character that begins a string; 0 if it is malformed. */
static inline int tli_utf8(const char *text) {
    const uint8_t *p = (const uint8_t *)text;
    if (p[0] < 0x80) return 1;
    int size = p[0] < 0xC2 ? 0 : p[0] < 0xE0 ? 2 : p[0] < 0xF0 ? 3 : p[0] < 0xF5 ? 4 : 0;
    for (int i = 1; i < size; i++)
        if ((p[i] & 0xC0) != 0x80) return 0;
    bool is_overlong = (p[0] == 0xE0 && p[1] < 0xA0) || (p[0] == 0xF0 && p[1] < 0x90);
    bool is_beyond = (p[0] == 0xED && p[1] > 0x9F) || (p[0] == 0xF4 && p[1] > 0x8F);
    return is_overlong || is_beyond ? 0 : size;
}

/* Likewise, but 0 for a control character too. */
static inline int tli_printable(const char *text) {
    const uint8_t *p = (const uint8_t *)text;
    return p[0] < 0x20 || p[0] == 0x7F || (p[0] == 0xC2 && p[1] < 0xA0) ? 0 : tli_utf8(text);
}

__attribute__((format(printf, 1, 2), cold)) static inline void tli_say(const char *format, ...) {
    char text[sizeof tli_message]; /* as the last message may be an argument */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (char *p = text; *p;) {
        int size = tli_printable(p);
        if (size) p += size;
        else *p++ = '?';
    }
    strcpy(tli_message, text);
}

static inline const char *tl_error(void) { return tli_message; }

static inline tl_status tli_no_descriptor(void) {
    return TLI_FAIL(TL_LIMIT_EXCEEDED, "this process has no free file descriptor; raise ulimit -n");
}

static inline tl_status tli_no_memory(void) {
    return TLI_FAIL(TL_LIMIT_EXCEEDED, "this process is out of memory, address space or mappings "
                    "(vm.max_map_count); release some values, or put many tensors in one bundle");
}

/* The failure that errno stands for. */
static inline tl_status tli_system(const char *doing) {
    if (errno == EMFILE || errno == ENFILE) return tli_no_descriptor();
    if (errno == ENOMEM) return tli_no_memory();
    return TLI_FAIL(TL_SYSTEM_ERROR, "cannot %s: %s", doing, strerror(errno));
}

static inline double tli_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static inline double tli_now(void) { return tli_clock(TLI_MONOTONIC); }

/* For less than a second. A signal may cut it short. */
static inline void tli_pause(double seconds) {
    struct timespec span = {0, (long)(seconds * 1e9)};
    nanosleep(&span, NULL);
}

static inline tl_status tli_check_timeout(double timeout) {
    if (timeout >= 0) return TL_OK;
    return TLI_FAIL(TL_INVALID_INPUT, "a timeout is seconds from 0 up, or TL_FOREVER; not %g",
                    timeout);
}

/* Whether either descriptor is readable by the deadline. One may be -1. */
static inline bool tli_poll(int first, int second, double deadline) {
    struct pollfd both[2] = {{first, POLLIN, 0}, {second, POLLIN, 0}};
    for (double left = deadline - tli_now();;) {
        if (poll(both, 2, left > 0 ? (int)(1000 * TLI_MIN(left, 3600) + 0.999) : 0) > 0)
            return true;
        if ((left = deadline - tli_now()) <= 0) return false;
    }
}

static inline void tli_lock(void) { pthread_mutex_lock(&tli_fork_lock); }
static inline void tli_unlock(void) { pthread_mutex_unlock(&tli_fork_lock); }
static inline bool tli_is_open(const tli_fd *fd) { return fd->number > 0; }
static inline int tli_number(const tli_fd *fd) { return fd->number - 1; }

/* Both are called with the fork lock, which is held since before the descriptor was made. */
static inline bool tli_enlist(tli_fd *fd, int number) {
    if (number < 0) return false;
    fd->number = number + 1;
    fd->back = &tli_descriptors;
    if ((fd->next = tli_descriptors)) fd->next->back = &fd->next;
    tli_descriptors = fd;
    return true;
}

static inline int tli_delist(tli_fd *fd) {
    int number = tli_number(fd);
    if (number >= 0 && (*fd->back = fd->next)) fd->next->back = fd->back;
    fd->number = 0;
    return number;
}

static inline void tli_close(tli_fd *fd) {
    if (!tli_is_open(fd)) return;
    tli_lock();
    close(tli_delist(fd));
    tli_unlock();
}

/* It does nothing if `to` is open already, or `from` is not. */
static inline void tli_move(tli_fd *to, tli_fd *from) {
    tli_lock();
    if (!tli_is_open(to)) tli_enlist(to, tli_delist(from));
    tli_unlock();
}

/* These two leave the reason for a failure in errno. */
static inline bool tli_open(tli_fd *fd, const char *path, int flags) {
    tli_lock();
    while (!tli_enlist(fd, open(path, flags | TLI_O_CLOEXEC)) && errno == EINTR) {}
    tli_unlock();
    return tli_is_open(fd);
}

/* An address has room for only 108 bytes, so a long path goes through its folder's descriptor. */
static inline bool tli_connect(tli_fd *fd, int type, const char *folder, const char *name) {
    struct sockaddr_un address = {AF_UNIX, ""};
    const size_t room = sizeof address.sun_path;
    tli_fd through = {0, NULL, NULL};
    if ((size_t)snprintf(address.sun_path, room, "%s/%s", folder, name) >= room) {
        if (!tli_open(&through, folder, TLI_O_PATH)) return false;
        snprintf(address.sun_path, room, "/proc/self/fd/%d/%.70s", tli_number(&through), name);
    }
    tli_lock();
    bool is_connected = tli_enlist(fd, socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    tli_unlock();
    is_connected =
        is_connected && !connect(tli_number(fd), (struct sockaddr *)&address, sizeof address);
    int reason = errno;
    tli_close(&through);
    if (!is_connected) tli_close(fd);
    errno = reason;
    return is_connected;
}

static inline void tli_before_fork(void) {
    tli_lock();
    tli_forks++;
}

static inline void tli_in_child(void) {
    while (tli_descriptors) close(tli_delist(tli_descriptors));
    tli_unlock();
}

static inline void tli_watch_forks(void) {
    pthread_atfork(tli_before_fork, tli_unlock, tli_in_child);
}

typedef struct tli_mapping {
    uint8_t *address;
    size_t size;
} tli_mapping;

/* A writable private mapping turns a stray write into a private copy of one page. */
typedef enum tli_access { TLI_COPY_ON_WRITE, TLI_READ_ONLY, TLI_WRITABLE } tli_access;

static inline void *tli_mmap(void *address, size_t size, const tli_fd *fd, tli_access access) {
    int flags = access == TLI_WRITABLE ? MAP_SHARED : MAP_PRIVATE | TLI_NORESERVE;
    int protection = access == TLI_READ_ONLY ? PROT_READ : PROT_READ | PROT_WRITE;
    return mmap(address, size, protection, address ? flags | MAP_FIXED : flags, tli_number(fd), 0);
}

/* Map a file over a mapping in one step, so that pointers into it stay valid. */
static inline tl_status tli_remap(const tli_mapping *mapping, const tli_fd *fd, tli_access access) {
    bool is_mapped = tli_mmap(mapping->address, mapping->size, fd, access) != MAP_FAILED;
    return is_mapped ? TL_OK : tli_system("map a file of the store");
}

/* A large file goes on a huge-page boundary, or it would get small pages. */
static inline tl_status tli_map(tli_mapping *out, const tli_fd *fd, size_t size,
                                tli_access access) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), lead = 0;
    uint8_t *area = NULL;
    size += -size % page;
    if (size >= TLI_HUGE_PAGE) {
        const int flags = MAP_PRIVATE | TLI_ANONYMOUS | TLI_NORESERVE;
        area = (uint8_t *)mmap(NULL, size + TLI_HUGE_PAGE, PROT_NONE, flags, -1, 0);
        if (area == MAP_FAILED) return tli_no_memory();
        if ((lead = -(uintptr_t)area % TLI_HUGE_PAGE)) munmap(area, lead);
        munmap(area + lead + size, TLI_HUGE_PAGE - lead);
    }
    void *address = tli_mmap(area ? area + lead : NULL, size, fd, access);
    if (address == MAP_FAILED) {
        tl_status status = tli_system("map a file of the store");
        if (area) munmap(area + lead, size);
        return status;
    }
    out->address = (uint8_t *)address, out->size = size;
    return TL_OK;
}

/* A writable mapping that no forked child gets, since it would hold the file open for writing. */
static inline tl_status tli_map_unshared(tli_mapping *out, const tli_fd *fd, size_t size) {
    tli_lock();
    tl_status status = tli_map(out, fd, size, TLI_WRITABLE);
    if (!status) madvise(out->address, out->size, TLI_DONTFORK);
    tli_unlock();
    return status;
}

static inline void tli_unmap(tli_mapping *mapping) {
    if (mapping->address) munmap(mapping->address, mapping->size);
    mapping->address = NULL;
}

static inline tl_status tli_stat(const tli_fd *fd, struct stat *out) {
    return fstat(tli_number(fd), out) ? tli_system("examine a file of the store") : TL_OK;
}

static inline tl_status tli_write(const tli_fd *fd, const void *bytes, uint64_t size, uint64_t at) {
    for (uint64_t done = 0; done < size;) {
        ssize_t count =
            pwrite(tli_number(fd), (const char *)bytes + done, size - done, (off_t)(at + done));
        if (count < 0 && errno != EINTR) return tli_system("write to a file of the store");
        done += (uint64_t)TLI_MAX(count, 0);
    }
    return TL_OK;
}

/* =================================================================================================
 * MessagePack, JSON and names
 * ============================================================================================== */

typedef enum tli_type {
    TLI_BAD, TLI_NIL, TLI_TRUTH, TLI_COUNT, TLI_NEGATIVE, TLI_FLOAT, TLI_STR, TLI_BIN, TLI_EXT,
    TLI_ARRAY, TLI_MAP
} tli_type;

/* After its first mistake a reader stays bad and gives only zeros, so one test at the end will
 * do. */
typedef struct tli_reader {
    const uint8_t *at, *end;
    bool is_bad;
} tli_reader;

typedef struct tli_item {
    tli_type type;
    uint64_t number;   /* an integer's or a double's bits, or how many bytes, items or pairs */
    const char *bytes; /* of a str, a bin or an ext */
    int code;          /* of an ext */
} tli_item;

static inline tli_reader tli_reader_of(const void *bytes, size_t size) {
    tli_reader reader = {(const uint8_t *)bytes, (const uint8_t *)bytes + size, false};
    return reader;
}

static inline tli_item tli_spoil(tli_reader *reader) {
    tli_item nothing = {TLI_BAD, 0, "", 0};
    reader->is_bad = true, reader->at = reader->end;
    return nothing;
}

static inline uint64_t tli_big_endian(tli_reader *reader, int size) {
    uint64_t number = 0;
    if (reader->end - reader->at < size) return tli_spoil(reader).number;
    while (size--) number = number << 8 | *reader->at++;
    return number;
}

/* The next item. The contents of an array or a map come after it. */
static inline tli_item tli_next(tli_reader *reader) {
    tli_item item = {TLI_BAD, 0, "", 0};
    int tag = (int)tli_big_endian(reader, 1), width = 0;
    if (tag < 0x80) item.type = TLI_COUNT, item.number = (uint64_t)tag;
    else if (tag < 0xA0) item.type = tag < 0x90 ? TLI_MAP : TLI_ARRAY, item.number = tag & 15;
    else if (tag < 0xC0) item.type = TLI_STR, item.number = tag & 31;
    else if (tag < 0xC2) item.type = tag == 0xC0 ? TLI_NIL : TLI_BAD;
    else if (tag < 0xC4) item.type = TLI_TRUTH, item.number = tag & 1;
    else if (tag < 0xC7) item.type = TLI_BIN, width = 1 << (tag - 0xC4);
    else if (tag < 0xCA) item.type = TLI_EXT, width = 1 << (tag - 0xC7);
    else if (tag < 0xCC) item.type = TLI_FLOAT, width = 4 << (tag - 0xCA);
    else if (tag < 0xD4) item.type = TLI_COUNT, width = 1 << (tag & 3);
    else if (tag < 0xD9) item.type = TLI_EXT, item.number = 1u << (tag - 0xD4);
    else if (tag < 0xDC) item.type = TLI_STR, width = 1 << (tag - 0xD9);
    else if (tag < 0xE0) item.type = tag < 0xDE ? TLI_ARRAY : TLI_MAP, width = 2 << (tag & 1);
    else item.type = TLI_NEGATIVE, item.number = (uint64_t)(tag - 256);
    if (width) item.number = tli_big_endian(reader, width);
    if (tag >= 0xD0 && tag < 0xD4 && item.number >> (8 * width - 1))
        item.type = TLI_NEGATIVE, item.number |= ~(uint64_t)0 << (8 * width - 1);
    if (tag == 0xCA) {
        float narrow;
        memcpy(&narrow, &item.number, 4);
        double wide = narrow;
        memcpy(&item.number, &wide, 8);
    }
    if (item.type == TLI_EXT) item.code = (int)tli_big_endian(reader, 1);
    bool is_too_long = item.type >= TLI_STR && item.number > (uint64_t)(reader->end - reader->at);
    if (reader->is_bad || item.type == TLI_BAD || is_too_long) return tli_spoil(reader);
    if (item.type >= TLI_STR && item.type <= TLI_EXT)
        item.bytes = (const char *)reader->at, reader->at += item.number;
    return item;
}

static inline tli_item tli_peek(tli_reader reader) { return tli_next(&reader); }

static inline tli_item tli_expect(tli_reader *reader, tli_type type) {
    tli_item item = tli_next(reader);
    return item.type == type ? item : tli_spoil(reader);
}

static inline uint64_t tli_count(tli_reader *reader) {
    return tli_expect(reader, TLI_COUNT).number;
}

static inline int64_t tli_integer(tli_reader *reader) {
    tli_item item = tli_next(reader);
    bool fits = item.type == TLI_NEGATIVE || (item.type == TLI_COUNT && item.number <= INT64_MAX);
    return (int64_t)(fits ? item.number : tli_spoil(reader).number);
}

/* The length of an array that must have at least so many items. */
static inline uint64_t tli_array(tli_reader *reader, uint64_t least) {
    uint64_t length = tli_expect(reader, TLI_ARRAY).number;
    return length >= least ? length : tli_spoil(reader).number;
}

/* Read an array of up to TLI_RANK integers, and give its length. */
static inline int tli_integers(tli_reader *reader, int64_t *out) {
    uint64_t length = tli_array(reader, 0);
    if (length > TLI_RANK) length = tli_spoil(reader).number;
    for (uint64_t i = 0; i < length; i++) out[i] = tli_integer(reader);
    return (int)length;
}

/* Skip whole values, with all that they contain. */
static inline void tli_skip(tli_reader *reader, uint64_t count) {
    for (; count && !reader->is_bad; count--) {
        tli_item item = tli_next(reader);
        if (item.type >= TLI_ARRAY) count += item.type == TLI_MAP ? 2 * item.number : item.number;
    }
}

static inline bool tli_is(tli_item item, const char *text) {
    return item.number == strlen(text) && item.type == TLI_STR &&
           !memcmp(item.bytes, text, item.number);
}

/* Read an id into room for its 32 digits and a terminator. It goes into paths, so it is checked. */
static inline void tli_id(tli_reader *reader, char *out) {
    tli_item item = tli_expect(reader, TLI_STR);
    memset(out, 0, 33);
    if (item.number == 32) memcpy(out, item.bytes, 32);
    if (strspn(out, "0123456789abcdef") != 32) tli_spoil(reader);
}

/* A growing buffer, which stays bad once memory has run out. Its owner frees `bytes`. */
typedef struct tli_writer {
    uint8_t *bytes;
    size_t size, room;
    bool is_bad;
} tli_writer;

/* Room for so many more bytes, or NULL. */
static inline uint8_t *tli_extend(tli_writer *writer, size_t size) {
    if (!writer->is_bad && writer->size + size >= writer->room) {
        writer->room = 2 * writer->size + size + 256;
        uint8_t *larger = (uint8_t *)realloc(writer->bytes, writer->room);
        if (larger) writer->bytes = larger;
        else writer->is_bad = true;
    }
    return writer->is_bad ? NULL : writer->bytes + (writer->size += size) - size;
}

static inline void tli_append(tli_writer *writer, const void *bytes, size_t size) {
    uint8_t *place = tli_extend(writer, size);
    if (place) memcpy(place, bytes, size);
}

static inline void tli_pack(tli_writer *writer, int tag, uint64_t number, int width) {
    uint8_t *place = tli_extend(writer, 1 + (size_t)width);
    if (place) *place++ = (uint8_t)tag;
    while (place && width--) *place++ = (uint8_t)(number >> 8 * width);
}

static inline void tli_pack_nil(tli_writer *writer) { tli_pack(writer, 0xC0, 0, 0); }
static inline void tli_pack_truth(tli_writer *writer, bool truth) {
    tli_pack(writer, 0xC2 + truth, 0, 0);
}

static inline void tli_pack_count(tli_writer *writer, uint64_t number) {
    int log = number >> 32 ? 3 : number >> 16 ? 2 : number >> 8 ? 1 : 0;
    if (number < 128) tli_pack(writer, (int)number, 0, 0);
    else tli_pack(writer, 0xCC + log, number, 1 << log);
}

/* Nil stands for no limit. */
static inline void tli_pack_seconds(tli_writer *writer, double seconds, bool is_given) {
    uint64_t bits;
    memcpy(&bits, &seconds, 8);
    if (is_given) tli_pack(writer, 0xCB, bits, 8);
    else tli_pack_nil(writer);
}

/* The start of a str, a bin, an array or a map. */
static inline void tli_pack_size(tli_writer *writer, tli_type type, size_t size) {
    int small = type == TLI_STR ? 0xA0 : type == TLI_ARRAY ? 0x90 : 0x80;
    int wide = type == TLI_STR ? 0xDA : type == TLI_BIN ? 0xC5 : type == TLI_ARRAY ? 0xDC : 0xDE;
    size_t least = type == TLI_STR ? 32 : type == TLI_BIN ? 0 : 16;
    if (size < least) tli_pack(writer, small + (int)size, 0, 0);
    else if (size < 256 && type <= TLI_BIN) tli_pack(writer, wide - 1, size, 1);
    else tli_pack(writer, wide + (size > 0xFFFF), size, size > 0xFFFF ? 4 : 2);
}

static inline void tli_pack_bytes(tli_writer *writer, tli_type type, const void *bytes,
                                  size_t size) {
    tli_pack_size(writer, type, size);
    tli_append(writer, bytes, size);
}

static inline void tli_pack_text(tli_writer *writer, const char *text) {
    tli_pack_bytes(writer, TLI_STR, text, strlen(text));
}

/* JSON is only checked, never decoded. Each of these gives the end of what begins at `p`, or NULL
 * if Python would refuse it. */

static inline const char *tli_blank(const char *p) { return p + strspn(p, " \t\r\n"); }

static inline const char *tli_digits(const char *p) {
    size_t count = strspn(p, "0123456789");
    return count ? p + count : NULL;
}

static inline const char *tli_json_string(const char *p) {
    bool wants_low = false; /* the second half of a surrogate pair */
    if (*p++ != '"') return NULL;
    while (*p != '"') {
        long unit = 0;
        if (p[0] == '\\' && p[1] == 'u') {
            char hex[5] = "";
            for (int i = 0; i < 4; i++)
                if (!(hex[i] = p[2 + i]) || !strchr("0123456789abcdefABCDEF", hex[i])) return NULL;
            unit = strtol(hex, NULL, 16), p += 6;
        } else if (p[0] == '\\') {
            if (!p[1] || !strchr("\"\\/bfnrt", p[1])) return NULL;
            p += 2;
        } else {
            if ((uint8_t)*p < 0x20 || !tli_utf8(p)) return NULL;
            p += tli_utf8(p);
        }
        if (wants_low != (unit >> 10 == 0x37)) return NULL;
        wants_low = unit >> 10 == 0x36;
    }
    return wants_low ? NULL : p + 1;
}

/* It must fit a double. `strtod` cannot say, as it depends on the locale. */
static inline const char *tli_json_number(const char *p) {
    const char *first = p + (*p == '-'), *largest = "17976931348623157";
    if (!(p = tli_digits(first)) || (*first == '0' && p > first + 1)) return NULL;
    long most = 309 - (p - first), exponent = 0;
    if (*p == '.' && !(p = tli_digits(p + 1))) return NULL;
    if (*p == 'e' || *p == 'E') {
        exponent = strtol(++p, NULL, 10);
        if (!(p = tli_digits(p + (*p == '+' || *p == '-')))) return NULL;
    }
    for (; exponent == most && *largest; largest++, first++) {
        first += *first == '.';
        if (*first != *largest) return *first > *largest && *first <= '9' ? NULL : p;
    }
    return exponent > most ? NULL : p;
}

/* If it is an object that has the key `wanted`, in quotes, `found` gets the start of that value. */
static inline const char *tli_json(const char *p, int depth, const char *wanted,
                                   const char **found) {
    p = tli_blank(p);
    if (*p == '"') return tli_json_string(p);
    if (!strncmp(p, "true", 4) || !strncmp(p, "null", 4)) return p + 4;
    if (!strncmp(p, "false", 5)) return p + 5;
    if (*p != '{' && *p != '[') return tli_json_number(p);
    char closing = *p == '{' ? '}' : ']';
    if (depth == TLI_NESTING) return NULL;
    if (*tli_blank(p + 1) == closing) return tli_blank(p + 1) + 1;
    do {
        const char *key = p = tli_blank(p + 1);
        if (closing == '}') {
            if (!(p = tli_json_string(key)) || *(p = tli_blank(p)) != ':') return NULL;
            p = tli_blank(p + 1);
            if (wanted && !strncmp(key, wanted, strlen(wanted))) *found = p;
        }
        if (!(p = tli_json(p, depth + 1, NULL, NULL))) return NULL;
    } while (*(p = tli_blank(p)) == ',');
    return *p == closing ? p + 1 : NULL;
}

static inline bool tli_is_json_object(const char *text, const char *wanted, const char **found) {
    const char *end = *tli_blank(text) == '{' ? tli_json(text, 0, wanted, found) : NULL;
    return end && !*tli_blank(end);
}

static inline tl_status tli_check_name(const char *name) {
    if (strlen(name) > TLI_NAME_BYTES)
        return TLI_FAIL(TL_LIMIT_EXCEEDED, "the name '%.40s...' has %zu bytes; shorten it to %d",
                        name, strlen(name), TLI_NAME_BYTES);
    for (const char *p = name; *p; p += tli_printable(p))
        if (!tli_printable(p))
            return TLI_FAIL(TL_INVALID_INPUT, "the name '%s' has a control character, or is not "
                            "UTF-8; remove that", name);
    for (const char *part = name;; part++) {
        size_t size = strcspn(part, "/");
        if (size <= 2 && strspn(part, ".") == size)
            return TLI_FAIL(TL_INVALID_INPUT, "the name '%s' has an empty, '.' or '..' part; use "
                            "one like 'models/base'", name);
        if (!*(part += size)) return TL_OK;
    }
}

/* =================================================================================================
 * The object file: its header and its manifest. Nothing here makes a system call
 * ============================================================================================== */

typedef struct tli_dtype {
    const char *name;
    uint8_t itemsize, dlpack;
} tli_dtype;

static inline const tli_dtype *tli_dtype_of(int dtype) {
    static const tli_dtype table[] = {
        {NULL, 0, 0}, {"bool", 1, 6}, {"int8", 1, 0}, {"int16", 2, 0}, {"int32", 4, 0},
        {"int64", 8, 0}, {"uint8", 1, 1}, {"uint16", 2, 1}, {"uint32", 4, 1}, {"uint64", 8, 1},
        {"float16", 2, 2}, {"float32", 4, 2}, {"float64", 8, 2}, {"complex64", 8, 5},
        {"complex128", 16, 5}, {"bfloat16", 2, 4}, {"float8_e3m4", 1, 7}, {"float8_e4m3", 1, 8},
        {"float8_e4m3b11fnuz", 1, 9}, {"float8_e4m3fn", 1, 10}, {"float8_e4m3fnuz", 1, 11},
        {"float8_e5m2", 1, 12}, {"float8_e5m2fnuz", 1, 13}, {"float8_e8m0fnu", 1, 14},
    };
    return &table[dtype >= TL_BOOL && dtype <= TL_FLOAT8_E8M0FNU ? dtype : 0];
}

static inline const char *tl_dtype_name(tl_dtype dtype) { return tli_dtype_of(dtype)->name; }
static inline size_t tl_itemsize(tl_dtype dtype) { return tli_dtype_of(dtype)->itemsize; }

enum { TLI_FORMAT = 2, TLI_EVICTABLE = 2, TLI_SPILLED = 4, TLI_CACHED = 16, TLI_LINK = 32 };

/* The first TLI_PREFIX_BYTES of a file. The name and the manifest follow. */
typedef struct tli_header {
    uint64_t magic;
    uint32_t format, checksum;
    uint8_t id[16];
    uint64_t version, data_size;
    double created, expires;
    uint32_t manifest_size;
    uint16_t name_size, flags;
    uint32_t data_checksum, zeros;
} tli_header;

static inline uint64_t tli_aligned(uint64_t size) { return (size + 63) & ~(uint64_t)63; }

static inline size_t tli_header_size(const tli_header *header) {
    return (size_t)TLI_PREFIX_BYTES + header->name_size + header->manifest_size;
}

static inline uint32_t tli_crc32(const uint8_t *bytes, size_t size) {
    static const uint32_t table[16] = {
        0x00000000, 0x1DB71064, 0x3B6E20C8, 0x26D930AC, 0x76DC4190, 0x6B6B51F4,
        0x4DB26158, 0x5005713C, 0xEDB88320, 0xF00F9344, 0xD6D6A3E8, 0xCB61B38C,
        0x9B64C2B0, 0x86D3D2D4, 0xA00AE278, 0xBDBDF21C,
    };
    uint32_t crc = ~0u;
    while (size--) {
        crc ^= *bytes++;
        crc = crc >> 4 ^ table[crc & 15];
        crc = crc >> 4 ^ table[crc & 15];
    }
    return ~crc;
}

static inline tl_status tli_damaged(const char *problem) {
    return TLI_FAIL(TL_DAMAGED, "the value cannot be read, as %s; write it again", problem);
}

/* Check a header's sizes, and unless it is a draft's, its magic and its format. */
static inline tl_status tli_check_header(const tli_header *header, uint64_t file_size,
                                         bool is_draft) {
    if (!is_draft && memcmp(&header->magic, "\x89TLOBJ\r\n", 8))
        return tli_damaged("its header was overwritten");
    if (!is_draft && (!header->format || header->format > TLI_FORMAT))
        return TLI_FAIL(TL_DAMAGED, "the object has format %u, and this program reads up to %d; "
                        "build it with a newer tensorlib.h", header->format, TLI_FORMAT);
    uint64_t end = tli_header_size(header), start = tli_aligned(end);
    bool has_data = is_draft || !(header->flags & TLI_SPILLED);
    if (header->manifest_size > TLI_HEADER_BYTES || end > file_size ||
        (has_data && (start > file_size || header->data_size > file_size - start)))
        return tli_damaged("its file is shorter than its header says");
    return TL_OK;
}

/* A tensor or a view, in elements from the start of its entry. */
typedef struct tli_layout {
    int ndim;
    int64_t shape[TLI_RANK], strides[TLI_RANK], offset;
} tli_layout;

/* The bytes of a compact tensor, or -1 if a length is negative or they could not be addressed. */
static inline int64_t tli_nbytes(const int64_t *shape, int ndim, size_t itemsize) {
    int64_t nbytes = (int64_t)itemsize;
    bool is_empty = false;
    for (int i = 0; i < ndim; i++) {
        if (shape[i] < 0 || __builtin_mul_overflow(nbytes, TLI_MAX(shape[i], 1), &nbytes))
            return -1;
        is_empty |= !shape[i];
    }
    return is_empty ? 0 : nbytes;
}

/* Whether every element lies within `room` bytes. `span` gets the lowest, and the last plus one. */
static inline bool tli_fits(const tli_layout *layout, size_t itemsize, int64_t room,
                            int64_t span[2]) {
    int64_t nbytes = tli_nbytes(layout->shape, layout->ndim, itemsize), step;
    span[0] = span[1] = nbytes ? layout->offset : 0;
    if (nbytes <= 0) return !nbytes;
    for (int i = 0; i < layout->ndim; i++) {
        int64_t *end = &span[layout->strides[i] >= 0];
        if (__builtin_mul_overflow(layout->strides[i], (int64_t)itemsize, &step) ||
            __builtin_mul_overflow(layout->strides[i], layout->shape[i] - 1, &step) ||
            __builtin_add_overflow(*end, step, end))
            return false;
    }
    return span[0] >= 0 && span[1] < room / (int64_t)itemsize && ++span[1];
}

/* An object in whose file a link's tensors lie. */
typedef struct tli_base {
    char id[33];
    int64_t size;
    tli_mapping mapping;
} tli_base;

/* A checked manifest. It points into the bytes that it was read from, and owns its two arrays. */
typedef struct tli_manifest {
    uint64_t data_size, count, base_count;
    const uint8_t **entries; /* where each begins */
    tli_base *bases;         /* NULL unless it is a link's */
    tli_reader tree;
    tli_item metadata;
} tli_manifest;

/* One row of the table of tensors: `extent` bytes from `start`, in the data or in a base's file. */
typedef struct tli_entry {
    tl_dtype dtype;
    uint64_t base, start;
    int64_t extent;
    tli_layout layout;
} tli_entry;

static inline bool tli_place_compact(tli_entry *entry, bool is_column_major, uint64_t data_size) {
    tli_layout *layout = &entry->layout;
    entry->extent = tli_nbytes(layout->shape, layout->ndim, tl_itemsize(entry->dtype));
    if (entry->extent < 0 || entry->start % 64 || entry->start > data_size) return false;
    layout->offset = 0;
    for (int64_t i = 0, step = 1; i < layout->ndim; i++) {
        int64_t axis = is_column_major ? i : layout->ndim - 1 - i;
        layout->strides[axis] = step;
        step *= TLI_MAX(layout->shape[axis], 1);
    }
    return (uint64_t)entry->extent <= data_size - entry->start;
}

/* A link says where the first element is, but a handle's view counts from the lowest. */
static inline bool tli_place_linked(tli_entry *entry, const tli_manifest *manifest) {
    size_t itemsize = tl_itemsize(entry->dtype);
    int64_t span[2];
    entry->layout.offset = (int64_t)(entry->start / itemsize);
    if (entry->base >= manifest->base_count || entry->start % itemsize ||
        !tli_fits(&entry->layout, itemsize, manifest->bases[entry->base].size, span))
        return false;
    entry->layout.offset -= span[0];
    entry->start = (uint64_t)span[0] * itemsize;
    entry->extent = (span[1] - span[0]) * (int64_t)itemsize;
    return true;
}

static inline tl_status tli_read_entry(tli_reader *reader, const tli_manifest *manifest,
                                       tli_entry *out) {
    uint64_t known = manifest->bases ? 6 : 4, fields = tli_array(reader, manifest->bases ? 6 : 3);
    tli_item name = tli_expect(reader, TLI_STR);
    out->layout.ndim = tli_integers(reader, out->layout.shape);
    out->start = tli_count(reader);
    bool is_column_major = fields > 3 && tli_expect(reader, TLI_TRUTH).number;
    out->base = manifest->bases ? tli_count(reader) : 0;
    if (manifest->bases && tli_integers(reader, out->layout.strides) != out->layout.ndim)
        tli_spoil(reader);
    tli_skip(reader, fields > known ? fields - known : 0);
    if (reader->is_bad) return tli_damaged("its manifest is malformed");
    int dtype = TL_BOOL;
    while (!tli_is(name, tli_dtype_of(dtype)->name))
        if (!tli_dtype_of(++dtype)->name)
            return TLI_FAIL(TL_DAMAGED,
                            "this program does not know the dtype '%.*s'; build it with a "
                            "newer tensorlib.h",
                            (int)TLI_MIN(name.number, 40), name.bytes);
    out->dtype = (tl_dtype)dtype;
    bool fits = manifest->bases ? tli_place_linked(out, manifest)
                                : tli_place_compact(out, is_column_major, manifest->data_size);
    return fits ? TL_OK : tli_damaged("a tensor does not fit its data");
}

static inline tl_status tli_read_bases(tli_reader reader, tli_manifest *out) {
    tli_array(&reader, 8);
    tli_skip(&reader, 7);
    uint64_t count = tli_array(&reader, 0);
    if (count > TLI_BASES) return tli_damaged("it links to too many objects");
    if (!(out->bases = (tli_base *)calloc(count + 1, sizeof *out->bases))) return tli_no_memory();
    for (; out->base_count < count; out->base_count++) {
        uint64_t fields = tli_array(&reader, 2);
        tli_id(&reader, out->bases[out->base_count].id);
        if ((out->bases[out->base_count].size = tli_integer(&reader)) < 1) tli_spoil(&reader);
        tli_skip(&reader, fields - 2);
    }
    return reader.is_bad ? tli_damaged("its manifest is malformed") : TL_OK;
}

static inline void tli_check_tree(tli_reader *reader, uint64_t entries, int depth) {
    tli_item item = tli_next(reader);
    if (item.type == TLI_NEGATIVE || item.type == TLI_BIN ||
        (item.type == TLI_COUNT && item.number >= entries) ||
        (item.type >= TLI_ARRAY && depth == TLI_NESTING))
        tli_spoil(reader);
    for (uint64_t i = 0; item.type >= TLI_ARRAY && i < item.number && !reader->is_bad; i++) {
        if (item.type == TLI_MAP && tli_peek(*reader).type == TLI_STR) tli_next(reader);
        else if (item.type == TLI_MAP) tli_integer(reader);
        tli_check_tree(reader, entries, depth + 1);
    }
}

/* Every tensor is checked against the data before any view is made. Free the arrays either way. */
static inline tl_status tli_read_manifest(tli_reader reader, uint64_t data_size, bool is_link,
                                          tli_manifest *out) {
    memset(out, 0, sizeof *out);
    out->data_size = data_size;
    if (is_link) TLI_TRY(tli_read_bases(reader, out));
    uint64_t fields = tli_array(&reader, 1);
    if ((out->count = tli_array(&reader, 0)) > TLI_TENSORS)
        return tli_damaged("it has too many tensors");
    if (!(out->entries = (const uint8_t **)malloc((out->count + 1) * sizeof *out->entries)))
        return tli_no_memory();
    for (uint64_t i = 0; i < out->count; i++) {
        tli_entry entry;
        out->entries[i] = reader.at;
        TLI_TRY(tli_read_entry(&reader, out, &entry));
    }
    tli_reader first = tli_reader_of("", 1), *tree = fields > 1 ? &reader : &first;
    out->tree = *tree;
    tli_check_tree(tree, out->count, 0);
    if (fields > 2) out->metadata = tli_expect(&reader, TLI_BIN);
    if (fields > 3 && !tli_is(tli_expect(&reader, TLI_STR), "cpu") && !reader.is_bad)
        return TLI_FAIL(TL_DAMAGED,
                        "the object is not in main memory; build with a newer tensorlib.h");
    tli_skip(&reader, fields > 4 ? fields - 4 : 0);
    tli_type root = tli_peek(out->tree).type;
    bool stands_alone = root == TLI_COUNT || root == TLI_MAP || root == TLI_EXT;
    bool is_sound = stands_alone && !first.is_bad && !reader.is_bad && reader.at == reader.end;
    return is_sound ? TL_OK : tli_damaged("its manifest is malformed");
}

/* =================================================================================================
 * Values: members, slices and DLPack
 * ============================================================================================== */

/* The memory behind the values of one object or message. The last of them frees it. */
typedef struct tli_object {
    size_t holders;
    bool is_writable;
    uint64_t version;
    tli_mapping mapping; /* unless the data is in this allocation */
    uint8_t *data;
    uint64_t data_size;
    uint8_t *packed; /* a private copy of the manifest */
    size_t packed_size;
    tli_manifest manifest;
    char *metadata;
} tli_object;

typedef struct tli_value {
    tl_value shown;
    tli_object *object;
    tli_reader node, *members; /* of a bundle */
    struct tli_draft *draft; /* until it is sealed */
    struct tli_loan *loan;   /* until it is sent */
    bool is_sealed;
} tli_value;

/* Its maker fills in `packed`, and either `mapping` and `data` or so many bytes at `data`. */
static inline tl_status tli_new_object(size_t packed_size, size_t room, tli_object **out) {
    tli_object *object = (tli_object *)malloc(sizeof *object + packed_size + 63 + room);
    if (!(*out = object)) return tli_no_memory();
    memset(object, 0, sizeof *object);
    object->holders = 1;
    object->packed = (uint8_t *)(object + 1), object->packed_size = packed_size;
    object->data = object->packed + packed_size;
    object->data += -(uintptr_t)object->data % 64;
    return TL_OK;
}

static inline void tli_let_go(tli_object *object) {
    if (!object || __atomic_sub_fetch(&object->holders, 1, __ATOMIC_ACQ_REL)) return;
    tli_unmap(&object->mapping);
    for (uint64_t i = 0; i < object->manifest.base_count; i++)
        tli_unmap(&object->manifest.bases[i].mapping);
    free(object->manifest.bases);
    free(object->manifest.entries);
    free(object->metadata);
    free(object);
}

static inline tl_status tli_decode(tli_object *object, bool is_link) {
    tli_reader reader = tli_reader_of(object->packed, object->packed_size);
    TLI_TRY(tli_read_manifest(reader, object->data_size, is_link, &object->manifest));
    tli_item metadata = object->manifest.metadata;
    if (!metadata.number) return TL_OK;
    if (!(object->metadata = (char *)calloc(metadata.number + 1, 1))) return tli_no_memory();
    memcpy(object->metadata, metadata.bytes, metadata.number);
    return TL_OK;
}

/* Room for what the value points to comes right after it. */
static inline tli_value *tli_new_value(tli_object *object, tl_kind kind, size_t room,
                                       tl_value **out) {
    tli_value *value = (tli_value *)calloc(1, sizeof *value + room);
    if (!value) return NULL;
    __atomic_add_fetch(&object->holders, 1, __ATOMIC_RELAXED);
    value->object = object;
    value->shown.kind = kind;
    value->shown.version = __atomic_load_n(&object->version, __ATOMIC_RELAXED);
    value->shown.metadata = object->metadata ? object->metadata : "{}";
    *out = &value->shown;
    return value;
}

static inline tl_status tli_new_tensor(tli_object *object, tl_dtype dtype, void *origin,
                                       const tli_layout *layout, tl_value **out) {
    size_t size = (size_t)layout->ndim * sizeof(int64_t), itemsize = tl_itemsize(dtype);
    tli_value *value = tli_new_value(object, TL_TENSOR, 2 * size, out);
    if (!value) return tli_no_memory();
    tl_tensor *tensor = &value->shown.tensor;
    bool is_empty = !tli_nbytes(layout->shape, layout->ndim, 1);
    tensor->data = (char *)origin + (is_empty ? 0 : layout->offset * (int64_t)itemsize);
    tensor->dtype = dtype, tensor->ndim = layout->ndim;
    tensor->shape = (int64_t *)memcpy(value + 1, layout->shape, size);
    tensor->strides = (int64_t *)memcpy((char *)(value + 1) + size, layout->strides, size);
    return TL_OK;
}

/* The tensor at a position of the table, or a view of it, which is checked. */
static inline tl_status tli_tensor_at(tli_object *object, uint64_t position, const tli_layout *view,
                                      tl_value **out) {
    tli_reader reader = {object->manifest.entries[position], object->packed + object->packed_size,
                         false};
    tli_entry entry;
    int64_t span[2];
    TLI_TRY(tli_read_entry(&reader, &object->manifest, &entry));
    if (view && !tli_fits(view, tl_itemsize(entry.dtype), entry.extent, span))
        return TLI_FAIL(TL_INVALID_INPUT,
                        "the handle's view does not fit its tensor; pass the handle whole");
    const tli_base *bases = object->manifest.bases;
    uint8_t *data = bases ? bases[entry.base].mapping.address : object->data;
    return tli_new_tensor(object, entry.dtype, data + entry.start, view ? view : &entry.layout,
                          out);
}

/* Read the key of a dict's next member, or make that of a list's, as text that may be in
 * `digits`. */
static inline tli_item tli_key(tli_reader *reader, tli_type branch, uint64_t position,
                               char digits[24]) {
    tli_item key = {TLI_COUNT, position, "", 0};
    if (branch == TLI_MAP) key = tli_next(reader);
    if (key.type == TLI_STR) return key;
    key.number = (uint64_t)snprintf(digits, 24, "%lld", (long long)key.number);
    key.bytes = digits;
    return key;
}

static inline tl_status tli_new_bundle(tli_object *object, tli_reader node, tl_value **out) {
    tli_reader whole = node;
    tli_item branch = tli_next(&node);
    tli_reader first = node;
    size_t count = branch.number, room = count * (sizeof(tli_reader) + sizeof(char *) + 1);
    char digits[24];
    for (size_t i = 0; i < count; i++, tli_skip(&first, 1))
        room += tli_key(&first, branch.type, i, digits).number;
    tli_value *value = tli_new_value(object, TL_BUNDLE, room, out);
    if (!value) return tli_no_memory();
    value->node = whole, value->members = (tli_reader *)(value + 1);
    const char **keys = (const char **)(value->members + count);
    char *text = (char *)(keys + count);
    for (size_t i = 0; i < count; i++, tli_skip(&node, 1)) {
        tli_item key = tli_key(&node, branch.type, i, digits);
        keys[i] = (char *)memcpy(text, key.bytes, key.number), text += key.number + 1;
        value->members[i] = node;
    }
    value->shown.count = count, value->shown.keys = keys;
    return TL_OK;
}

/* The value of a node of the tree. */
static inline tl_status tli_value_of(tli_object *object, tli_reader node, tl_value **out) {
    tli_item item = tli_peek(node);
    if (item.type == TLI_COUNT) return tli_tensor_at(object, item.number, NULL, out);
    if (item.type >= TLI_ARRAY) return tli_new_bundle(object, node, out);
    /* An integer may have a ninth byte that only repeats its sign. */
    if (item.type == TLI_EXT && item.number == 9 &&
        (int8_t)item.bytes[8] == (int8_t)item.bytes[7] >> 7)
        item.number = 8;
    if (item.type == TLI_EXT && (item.code != 1 || item.number > 8))
        return TLI_FAIL(TL_UNSUPPORTED_TYPE,
                        "the value is %s, which C does not read; use Python, or "
                        "store its data as tensors",
                        item.code == 1   ? "an integer of more than 64 bits"
                        : item.code == 2 ? "a column"
                        : item.code == 3 ? "a pickled object"
                                         : "of a newer kind");
    tl_kind kind = item.type == TLI_EXT ? TL_INTEGER : item.type == TLI_FLOAT ? TL_REAL
                 : item.type == TLI_TRUTH ? TL_BOOLEAN : item.type == TLI_STR ? TL_TEXT : TL_NONE;
    tli_value *value = tli_new_value(object, kind, kind == TL_TEXT ? item.number + 1 : 0, out);
    if (!value) return tli_no_memory();
    tl_value *shown = &value->shown;
    if (kind == TL_TEXT)
        shown->text = (char *)memcpy(value + 1, item.bytes, shown->count = item.number);
    if (kind == TL_REAL) memcpy(&shown->real, &item.number, 8);
    if (kind == TL_BOOLEAN) shown->integer = (int64_t)item.number;
    if (kind == TL_INTEGER && item.number) {
        shown->integer = item.bytes[item.number - 1] & 0x80 ? -1 : 0;
        memcpy(&shown->integer, item.bytes, item.number);
    }
    return TL_OK;
}

/* Decode an object and give it as a whole. Its maker's hold on it ends here, even on failure. */
static inline tl_status tli_root(tli_object *object, tl_value **out) {
    tl_status status = tli_decode(object, false);
    if (!status) status = tli_value_of(object, object->manifest.tree, out);
    tli_let_go(object);
    return status;
}

/* Keys may hold dots themselves, so each one that fits is tried; an exact one first. */
static inline bool tli_find(tli_reader *node, const char *dotted) {
    size_t size = strlen(dotted);
    for (int is_exact = 1; is_exact >= 0; is_exact--) {
        tli_reader reader = *node;
        tli_item branch = tli_next(&reader);
        for (uint64_t i = 0; branch.type >= TLI_ARRAY && i < branch.number;
             i++, tli_skip(&reader, 1)) {
            char digits[24];
            tli_item key = tli_key(&reader, branch.type, i, digits);
            tli_reader member = reader;
            if (key.number > size || memcmp(key.bytes, dotted, key.number)) continue;
            if (is_exact ? key.number == size && key.type == TLI_STR
                         : key.number == size || (dotted[key.number] == '.' &&
                                                  tli_find(&member, dotted + key.number + 1)))
                return *node = member, true;
        }
    }
    return false;
}

static inline tl_status tli_check_kind(const tl_value *value, tl_kind kind) {
    if (value->kind == kind) return TL_OK;
    return TLI_FAIL(TL_INVALID_INPUT, "the value is not a %s; look at its kind first",
                    kind == TL_TENSOR ? "tensor" : "bundle");
}

static inline tl_status tl_member(const tl_value *bundle, const char *keys, tl_value **out) {
    TLI_CLEAR(out);
    TLI_NEED(bundle && keys);
    TLI_TRY(tli_check_kind(bundle, TL_BUNDLE));
    const tli_value *value = (const tli_value *)bundle;
    tli_reader node = value->node;
    if (tli_find(&node, keys)) return tli_value_of(value->object, node, out);
    return TLI_FAIL(TL_NOT_FOUND, "the bundle has no member '%.200s'; its `keys` say which it has",
                    keys);
}

static inline tl_status tl_member_at(const tl_value *bundle, size_t position, tl_value **out) {
    TLI_CLEAR(out);
    TLI_NEED(bundle);
    TLI_TRY(tli_check_kind(bundle, TL_BUNDLE));
    const tli_value *value = (const tli_value *)bundle;
    if (position < bundle->count) return tli_value_of(value->object, value->members[position], out);
    return TLI_FAIL(TL_NOT_FOUND, "the bundle has %zu members, so none at position %zu",
                    bundle->count, position);
}

/* What lies between two commas of an index. */
enum { TLI_POSITION, TLI_RANGE, TLI_ELLIPSIS, TLI_NEW_AXIS };
typedef struct tli_part {
    int kind;
    bool is_given[3];
    int64_t bounds[3]; /* start, stop and step */
} tli_part;

static inline bool tli_word(const char **p, const char *word) {
    bool is_there = !strncmp(*p, word, strlen(word));
    if (is_there) *p = tli_blank(*p + strlen(word));
    return is_there;
}

/* False if there is nothing to read. A number that is too large becomes the largest, as in
 * Python. */
static inline bool tli_read_part(const char **p, tli_part *out) {
    int colons = 0;
    bool is_none = false;
    memset(out, 0, sizeof *out);
    if (tli_word(p, "...") || tli_word(p, "Ellipsis")) return out->kind = TLI_ELLIPSIS, true;
    if (tli_word(p, "newaxis") || tli_word(p, "np.newaxis")) return out->kind = TLI_NEW_AXIS, true;
    if (tli_word(p, ":::")) return out->kind = TLI_RANGE, true;
    do {
        const char *end = tli_digits(*p + (**p == '-' || **p == '+'));
        if (end) {
            int64_t bound = strtoll(*p, NULL, 10);
            out->bounds[colons] = TLI_MAX(bound, -INT64_MAX), out->is_given[colons] = true;
            *p = tli_blank(end);
        } else is_none = tli_word(p, "None");
    } while (colons < 2 && tli_word(p, ":") && ++colons);
    out->kind = colons ? TLI_RANGE : is_none ? TLI_NEW_AXIS : TLI_POSITION;
    return colons || is_none || out->is_given[0];
}

/* Gives how many parts there are, or -1. More than `room` are refused like any bad index. */
static inline int tli_read_index(const char *text, tli_part *parts, int room) {
    const char *p = tli_blank(text);
    bool has_bracket = tli_word(&p, "["), has_parenthesis = tli_word(&p, "(");
    int count = 0;
    while (count < room && tli_read_part(&p, &parts[count]) && ++count && tli_word(&p, ",")) {}
    return (has_parenthesis && !tli_word(&p, ")")) || (has_bracket && !tli_word(&p, "]")) || *p
               ? -1
               : count;
}

/* A range's start or stop on an axis, by Python's rules. */
static inline int64_t tli_bound(const tli_part *range, int which, int64_t length,
                                bool is_reversed) {
    int64_t lowest = is_reversed ? -1 : 0, highest = length + lowest, bound = range->bounds[which];
    if (!range->is_given[which]) return is_reversed == !which ? highest : lowest;
    return bound < 0 ? TLI_MAX(bound + length, lowest) : TLI_MIN(bound, highest);
}

static inline tl_status tl_slice(const tl_value *tensor, const char *index, tl_value **out) {
    TLI_CLEAR(out);
    TLI_NEED(tensor && index);
    TLI_TRY(tli_check_kind(tensor, TL_TENSOR));
    if (strlen(index) > TLI_INDEX_CHARS)
        return TLI_FAIL(TL_LIMIT_EXCEEDED, "the index has %zu characters; shorten it to %d",
                        strlen(index), TLI_INDEX_CHARS);
    const tl_tensor *from = &tensor->tensor;
    tli_part parts[2 * TLI_RANK + 2];
    int count = tli_read_index(index, parts, 2 * TLI_RANK + 1), of_kind[4] = {0, 0, 0, 0};
    if (count < 0)
        return TLI_FAIL(TL_INVALID_INPUT, "cannot read the index '%.200s'; between commas write an "
                        "integer, start:stop:step, ... or None", index);
    for (int i = 0; i < count; i++) of_kind[parts[i].kind]++;
    int untouched = from->ndim - of_kind[TLI_POSITION] - of_kind[TLI_RANGE], axis = 0;
    if (untouched < 0 || of_kind[TLI_ELLIPSIS] > 1 ||
        from->ndim + of_kind[TLI_NEW_AXIS] - of_kind[TLI_POSITION] > TLI_RANK)
        return TLI_FAIL(TL_INVALID_INPUT,
                        "the index '%.200s' has too many parts for a tensor of %d "
                        "axes, or more than one '...'",
                        index, from->ndim);
    if (!of_kind[TLI_ELLIPSIS]) parts[count++].kind = TLI_ELLIPSIS;

    tli_layout view;
    uint64_t offset = 0; /* unsigned, as the strides of an empty tensor may be anything */
    view.ndim = 0;
    for (const tli_part *part = parts; part < parts + count; part++) {
        if (part->kind == TLI_NEW_AXIS) {
            view.shape[view.ndim] = 1, view.strides[view.ndim++] = 0;
        } else if (part->kind == TLI_ELLIPSIS) {
            for (int i = 0; i < untouched; i++, axis++)
                view.shape[view.ndim] = from->shape[axis],
                view.strides[view.ndim++] = from->strides[axis];
        } else if (part->kind == TLI_POSITION) {
            int64_t length = from->shape[axis], position = part->bounds[0];
            if (position < -length || position >= length)
                return TLI_FAIL(TL_INVALID_INPUT,
                                "index %lld is out of bounds for axis %d with size %lld",
                                (long long)position, axis, (long long)length);
            offset += (uint64_t)(position < 0 ? position + length : position) *
                      (uint64_t)from->strides[axis++];
        } else {
            int64_t step = part->is_given[2] ? part->bounds[2] : 1;
            if (!step)
                return TLI_FAIL(TL_INVALID_INPUT, "a step in the index '%.200s' is zero", index);
            int64_t start = tli_bound(part, 0, from->shape[axis], step < 0);
            int64_t stop = tli_bound(part, 1, from->shape[axis], step < 0);
            int64_t span = step < 0 ? start - stop : stop - start;
            int64_t length = span > 0 ? (span - 1) / llabs(step) + 1 : 0;
            uint64_t stride = (uint64_t)from->strides[axis++];
            offset += (uint64_t)start * stride;
            view.shape[view.ndim] = length;
            view.strides[view.ndim++] = (int64_t)(length > 1 ? stride * (uint64_t)step : stride);
        }
    }
    view.offset = (int64_t)offset;
    return tli_new_tensor(((const tli_value *)tensor)->object, from->dtype, from->data, &view, out);
}

/* The layout of DLManagedTensorVersioned 1.x. To define that type here would clash with a dlpack.h
 * that comes later. The two types meet only through memcpy, which any type may alias. */
typedef struct tli_managed {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct DLManagedTensorVersioned *);
    uint64_t flags;
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} tli_managed;

static inline void tli_delete_managed(struct DLManagedTensorVersioned *self) {
    tli_managed managed;
    if (!self) return;
    memcpy(&managed, (void *)self, sizeof managed);
    tli_let_go((tli_object *)managed.context);
    free(self);
}

static inline tl_status tl_to_dlpack(const tl_value *tensor,
                                     struct DLManagedTensorVersioned **out) {
    TLI_CLEAR(out);
    TLI_NEED(tensor);
    TLI_TRY(tli_check_kind(tensor, TL_TENSOR));
    const tl_tensor *from = &tensor->tensor;
    const tli_dtype *dtype = tli_dtype_of(from->dtype);
    tli_object *object = ((const tli_value *)tensor)->object;
    size_t size = (size_t)from->ndim * sizeof(int64_t);
    char *block = (char *)malloc(sizeof(tli_managed) + 2 * size);
    if (!block) return tli_no_memory();
    tli_managed managed = {
        1, 1, object, tli_delete_managed, !__atomic_load_n(&object->is_writable, __ATOMIC_RELAXED),
        tli_nbytes(from->shape, from->ndim, 1) ? from->data : NULL, 1, 0, from->ndim,
        dtype->dlpack, (uint8_t)(8 * dtype->itemsize), 1,
        (int64_t *)memcpy(block + sizeof managed, from->shape, size),
        (int64_t *)memcpy(block + sizeof managed + size, from->strides, size), 0,
    };
    __atomic_add_fetch(&object->holders, 1, __ATOMIC_RELAXED);
    *out = (struct DLManagedTensorVersioned *)memcpy(block, &managed, sizeof managed);
    return TL_OK;
}

static inline tl_status tl_from_dlpack(const struct DLManagedTensorVersioned *from,
                                       tl_tensor *out) {
    TLI_NEED(from && out);
    tli_managed managed;
    memset(out, 0, sizeof *out);
    memcpy(&managed.major, (const void *)from, sizeof managed.major);
    if (managed.major != 1)
        return TLI_FAIL(TL_UNSUPPORTED_TYPE, "the tensor is of DLPack %u; ask its producer for 1",
                        managed.major);
    memcpy(&managed, (const void *)from, sizeof managed);
    if (managed.device_type != 1 && managed.device_type != 3 &&
        managed.device_type != 11) /* or pinned */
        return TLI_FAIL(TL_UNSUPPORTED_TYPE,
                        "the tensor is on a device of DLPack type %d; copy it to "
                        "the CPU first",
                        managed.device_type);
    for (int dtype = TL_BOOL; tli_dtype_of(dtype)->name && managed.lanes == 1; dtype++) {
        const tli_dtype *known = tli_dtype_of(dtype);
        if (known->dlpack != managed.code || 8 * known->itemsize != managed.bits) continue;
        out->data = managed.data ? (char *)managed.data + managed.byte_offset : NULL;
        out->dtype = (tl_dtype)dtype, out->ndim = managed.ndim;
        out->shape = managed.shape, out->strides = managed.strides;
        return TL_OK;
    }
    return TLI_FAIL(TL_UNSUPPORTED_TYPE,
                    "a store has no dtype of DLPack code %d with %d bits and %d "
                    "lanes; convert the tensor first",
                    managed.code, managed.bits, managed.lanes);
}

/* =================================================================================================
 * The store, and the control protocol
 * ============================================================================================== */

struct tl_store {
    size_t holders; /* the user, and each draft, channel and subscription */
    double timeout;
    tli_access sealed; /* how it maps what is only read */
    tli_fd idle;       /* a connection that no call is using */
    char path[TLI_PATH_BYTES - 256];
};

/* The path of an entry in one of the store's flat folders, where 0x1F stands for a name's slash. */
static inline const char *tli_path(char *out, const tl_store *store, const char *folder,
                                   const char *name) {
    int start = snprintf(out, TLI_PATH_BYTES, "%s/%.16s/", store->path, folder);
    snprintf(out + start, TLI_NAME_BYTES + 1, "%.200s", name);
    for (char *slash = out + start; (slash = strchr(slash, '/'));) *slash = 0x1F;
    return out;
}

static inline tl_status tli_denied(const tl_store *store) {
    return TLI_FAIL(TL_ACCESS_DENIED,
                    "user %u may not use the store '%.300s'; start its service with "
                    "--read-group or --write-group, and run this program in that group",
                    geteuid(), store->path);
}

/* A passing failure does not mean that the store is gone. */
static inline tl_status tli_check_store(const tl_store *store) {
    char path[TLI_PATH_BYTES];
    if (!access(tli_path(path, store, "names", ""), F_OK) || (errno != ENOENT && errno != ENOTDIR))
        return TL_OK;
    return TLI_FAIL(TL_SERVICE_UNAVAILABLE, "the store '%.300s' is gone, with its tensors; start a "
                    "service on it again", store->path);
}

/* Read store.json into `text`. `found` gets the start of the value of a key, or else "". */
static inline tl_status tli_describe(const tl_store *store, char *text, size_t room,
                                     const char *key, const char **found) {
    char path[TLI_PATH_BYTES];
    tli_fd fd = {0, NULL, NULL};
    snprintf(path, sizeof path, "%s/store.json", store->path);
    if (!tli_open(&fd, path, O_RDONLY | O_NONBLOCK)) {
        if (errno == EACCES) return tli_denied(store);
        if (errno != ENOENT && errno != ENOTDIR) return tli_system("open store.json");
        return TLI_FAIL(TL_SERVICE_UNAVAILABLE,
                        "there is no store at '%.300s'; run `tensorlib serve`. In "
                        "a container, mount the service's volume and set TENSORLIB_STORE to it",
                        store->path);
    }
    ssize_t size = pread(tli_number(&fd), text, room - 1, 0);
    tl_status status = size < 0 ? tli_system("read store.json") : TL_OK;
    tli_close(&fd);
    TLI_TRY(status);
    text[size] = 0, *found = "";
    if (tli_is_json_object(text, key, found)) return TL_OK;
    return TLI_FAIL(TL_DAMAGED, "store.json in '%.300s' is damaged; remove it", store->path);
}

static inline tl_status tli_locate(tl_store *store, const char *path) {
    char own[40], here[sizeof store->path] = "", text[4 * TLI_PATH_BYTES];
    snprintf(own, sizeof own, "/dev/shm/tensorlib-%u", geteuid());
    if (!path || !*path) path = getenv("TENSORLIB_STORE");
    if (!path || !*path) path = own;
    if (*path != '/' && !getcwd(here, sizeof here)) return tli_system("find the working directory");
    size_t size =
        (size_t)snprintf(store->path, sizeof store->path, "%s%s%s", here, *here ? "/" : "", path);
    if (size >= sizeof store->path)
        return TLI_FAIL(TL_LIMIT_EXCEEDED, "the store's path has %zu bytes; use a shorter one",
                        size);
    while (size > 1 && store->path[size - 1] == '/') store->path[--size] = 0;

    const char *format = "";
    struct stat found;
    tl_status status = tli_describe(store, text, sizeof text, "\"format\"", &format);
    /* Anyone can create the default directory, as /dev/shm is open to all. */
    if (!strcmp(store->path, own) && !lstat(own, &found) &&
        (found.st_uid != geteuid() || !S_ISDIR(found.st_mode) || found.st_mode & 022))
        return TLI_FAIL(TL_ACCESS_DENIED,
                        "%s is not a directory that only you can change; remove it, "
                        "or set TENSORLIB_STORE to another place",
                        own);
    if (status || strtol(format, NULL, 10) == 1) return status;
    return TLI_FAIL(TL_DAMAGED,
                    "the store '%.300s' has format %ld, and this program reads 1; build it "
                    "with a newer tensorlib.h",
                    store->path, strtol(format, NULL, 10));
}

static inline tl_status tl_open(const char *path, const tl_settings *settings, tl_store **out) {
    TLI_CLEAR(out);
    if (settings) TLI_TRY(tli_check_timeout(settings->timeout));
    pthread_once(&tli_once, tli_watch_forks);
    tl_store *store = (tl_store *)calloc(1, sizeof *store);
    if (!store) return tli_no_memory();
    store->holders = 1;
    store->timeout = settings && settings->timeout > 0 ? settings->timeout : 10;
    store->sealed = settings && settings->map_read_only ? TLI_READ_ONLY : TLI_COPY_ON_WRITE;
    tl_status status = tli_locate(store, path);
    if (status) free(store);
    else *out = store;
    return status;
}

static inline tl_store *tli_hold_store(tl_store *store) {
    __atomic_add_fetch(&store->holders, 1, __ATOMIC_RELAXED);
    return store;
}

static inline void tl_close(tl_store *store) {
    if (!store || __atomic_sub_fetch(&store->holders, 1, __ATOMIC_ACQ_REL)) return;
    tli_close(&store->idle);
    free(store);
}

enum {
    TLI_PUT = 1,
    TLI_CREATE = 2,
    TLI_SEAL = 3,
    TLI_WAIT = 6,
    TLI_RESTORE = 8,
    TLI_OPEN_DRAFT = 19,
    TLI_OPEN_CHANNEL = 25,
    TLI_FIND_CHANNEL = 26,
    TLI_JOIN = 27,
    TLI_LISTEN = 28,
    TLI_MESSAGE_FILE = 29
};

/* The requests of one call, on one connection at a time. It owns the last reply's descriptors. */
typedef struct tli_exchange {
    tl_store *store;
    double deadline, grace; /* with a deadline of 0, the store's timeout bounds each outage */
    int tries;              /* in this outage, which began at `since` */
    double since, began;
    tli_fd socket, fds[4];
    tli_writer request;
    tli_reader reply;
    uint8_t buffer[16384]; /* for the longest error */
} tli_exchange;

static inline void tli_begin(tli_exchange *x, tl_store *store, double deadline, double grace) {
    memset(x, 0, offsetof(tli_exchange, buffer));
    x->store = store, x->deadline = deadline, x->grace = grace;
    tli_move(&x->socket, &store->idle);
}

static inline void tli_close_reply(tli_exchange *x) {
    for (int i = 0; i < 4; i++) tli_close(&x->fds[i]);
}

/* It passes the status on. After a failure it hangs up, which discards any draft that was begun. */
static inline tl_status tli_end(tli_exchange *x, tl_status status) {
    tli_close_reply(x);
    if (!status) tli_move(&x->store->idle, &x->socket);
    tli_close(&x->socket);
    free(x->request.bytes);
    return status;
}

/* Begin a request that has so many fields after its tag. */
static inline tli_writer *tli_request(tli_exchange *x, int tag, size_t fields) {
    x->request.size = 0;
    tli_pack_count(&x->request, 1); /* the protocol's version */
    tli_pack_size(&x->request, TLI_ARRAY, 1 + fields);
    tli_pack_count(&x->request, (uint64_t)tag);
    return &x->request;
}

static inline tl_status tli_post(const tl_store *store, tli_fd *socket, const void *request,
                                 size_t size) {
    if (!tli_is_open(socket) && !tli_connect(socket, SOCK_SEQPACKET, store->path, "control.sock")) {
        if (errno == EACCES) return tli_denied(store);
        bool is_away =
            errno == ENOENT || errno == ENOTDIR || errno == ECONNREFUSED || errno == EAGAIN;
        return is_away || errno == EINTR ? TLI_LOST : tli_system("connect to the service");
    }
    return send(tli_number(socket), request, size, MSG_NOSIGNAL) < 0 ? TLI_LOST : TL_OK;
}

/* Whether a reply comes. A running service may take as long as its work needs, so a late one is
 * pinged on a second connection, and is given up on only if it does not answer there either. */
static inline bool tli_await(tli_exchange *x) {
    static const uint8_t ping[] = {1, 0x93, TLI_WAIT, 0xA4, 'p', 'i', 'n', 'g', 0};
    bool is_bounded = x->deadline > 0 && x->deadline < TL_FOREVER, answers = true;
    double patience = is_bounded ? 1 : TLI_MAX(x->store->timeout, 1);
    while (answers) {
        double now = tli_now(),
               late = (is_bounded ? TLI_MAX(x->deadline, now) : now) + 0.2 * patience;
        if (tli_poll(tli_number(&x->socket), -1, late)) return true;
        tli_fd other = {0, NULL, NULL};
        tl_status status = tli_post(x->store, &other, ping, sizeof ping);
        if (status != TL_LIMIT_EXCEEDED) /* which says nothing of the service */
            answers = tli_poll(tli_number(&x->socket), status ? -1 : tli_number(&other),
                               tli_now() + 0.8 * patience);
        tli_close(&other);
    }
    return false;
}

/* The size of the reply that has arrived, or 0 if the service has hung up. */
static inline size_t tli_receive(tli_exchange *x) {
    size_t control[CMSG_SPACE(4 * sizeof(int)) / sizeof(size_t)], count = 0;
    struct iovec into = {x->buffer, sizeof x->buffer};
    struct msghdr message;
    memset(&message, 0, sizeof message);
    message.msg_iov = &into, message.msg_iovlen = 1;
    message.msg_control = control, message.msg_controllen = sizeof control;
    tli_lock();
    ssize_t size = recvmsg(tli_number(&x->socket), &message, MSG_CMSG_CLOEXEC);
    struct cmsghdr *rights = size < 0 ? NULL : CMSG_FIRSTHDR(&message);
    if (rights && rights->cmsg_type == SCM_RIGHTS)
        count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    for (size_t i = 0; i < count; i++) {
        int number;
        memcpy(&number, CMSG_DATA(rights) + i * sizeof number, sizeof number);
        tli_enlist(&x->fds[i], number);
    }
    tli_unlock();
    return (size_t)TLI_MAX(size, 0);
}

/* For after the fields of a reply have been read. */
static inline tl_status tli_check_reply(const tli_exchange *x) {
    if (!x->reply.is_bad) return TL_OK;
    return TLI_FAIL(
        TL_DAMAGED,
        "the service's reply cannot be read; build with the tensorlib.h of its release");
}

static inline tl_status tli_refusal(tli_exchange *x) {
    static const char *const names[] = {
        "NotFound", "AlreadyExists", "VersionConflict", "StoreFull", "Busy", "ServiceUnavailable",
        "AccessDenied", "Damaged", "InvalidInput", "LimitExceeded", "UnsupportedType", "QueueEmpty",
        "QueueFull", "EndOfStream",
    };
    tli_array(&x->reply, 2);
    tli_item name = tli_expect(&x->reply, TLI_STR), message = tli_expect(&x->reply, TLI_STR);
    TLI_TRY(tli_check_reply(x));
    tl_status status = TL_NOT_FOUND;
    while (status < TL_SYSTEM_ERROR && !tli_is(name, names[status - 1])) status++;
    return TLI_FAIL(status, "%.*s", (int)message.number, message.bytes);
}

/* Send the request once, and wait for its reply, which must bring so many descriptors. */
static inline tl_status tli_call(tli_exchange *x, int descriptors) {
    tli_close_reply(x);
    if (x->request.is_bad) return tli_no_memory();
    if (!x->tries) x->began = tli_now();
    tl_status status = tli_post(x->store, &x->socket, x->request.bytes, x->request.size);
    bool is_silent = !status && !tli_await(x);
    /* Once the socket is shut, a reply either is here or fails to send: none goes missing. The
     * service also drops a request that it finds on a shut socket. */
    if (is_silent) shutdown(tli_number(&x->socket), SHUT_RDWR);
    size_t size = status ? 0 : tli_receive(x);
    if (!size || is_silent) tli_close(&x->socket);
    if (!size && is_silent)
        return TLI_FAIL(TL_SERVICE_UNAVAILABLE,
                        "the service of the store '%.300s' does not answer; if it is "
                        "stopped or frozen, continue or restart it. Reading works without it",
                        x->store->path);
    if (!size) return status ? status : TLI_LOST;
    x->reply = tli_reader_of(x->buffer + 1, size - 1);
    if (x->buffer[0]) return tli_refusal(x);
    /* The kernel drops the descriptors that find no free number. */
    return descriptors && !tli_is_open(&x->fds[descriptors - 1]) ? tli_no_descriptor() : TL_OK;
}

/* Whether to go through the requests again, because the service was lost and may come back. */
static inline bool tli_retry(tli_exchange *x, tl_status *status) {
    if (*status != TLI_LOST) return x->tries = 0, false;
    double now = tli_now(), timeout = x->store->timeout;
    if (!x->tries || now - x->began > 0.25)
        x->tries = 0, x->since = now; /* it was back meanwhile */
    double end = x->deadline > 0 ? TLI_MAX(x->deadline, x->since) + TLI_MIN(x->grace, timeout)
                                 : x->since + timeout;
    if (x->tries++) { /* at first, the connection may only have been stale */
        if (!(*status = tli_check_store(x->store)) && now >= end)
            *status = TLI_FAIL(TL_SERVICE_UNAVAILABLE,
                               "no service answers for the store '%.300s'; run "
                               "`tensorlib serve`. Reading works without one",
                               x->store->path);
        if (*status) return x->tries = 0, false;
        tli_pause(TLI_MIN(0.05, 0.002 * x->tries));
    }
    x->began = tli_now();
    return true;
}

/* As `tli_call`, but again for as long as the service may come back. */
static inline tl_status tli_ask(tli_exchange *x, int descriptors) {
    tl_status status;
    do status = tli_call(x, descriptors);
    while (tli_retry(x, &status));
    return status;
}

/* =================================================================================================
 * Reading: by name and by handle
 * ============================================================================================== */

/* An open object file, and what its header says. */
typedef struct tli_file {
    tli_fd fd;
    struct stat found;
    tli_header header;
    char id[33], name[TLI_NAME_BYTES + 1];
    tli_object *object; /* with the manifest, but with no data yet */
} tli_file;

static inline void tli_close_file(tli_file *file) {
    tli_close(&file->fd);
    tli_let_go(file->object);
    file->object = NULL;
}

/* A file that is not sealed gives TLI_NOT_YET, unless a draft is what is expected. */
static inline tl_status tli_read_header(tli_file *file, bool is_draft) {
    tli_header *header = &file->header;
    uint8_t first[512], *raw = first;
    ssize_t size = pread(tli_number(&file->fd), first, sizeof first, 0);
    if (size < 0) return tli_system("read a file of the store");
    if (size < TLI_PREFIX_BYTES) return tli_damaged("its file is shorter than a header");
    memcpy(header, first, TLI_PREFIX_BYTES);
    if (!header->magic && !is_draft) return TLI_NOT_YET;
    TLI_TRY(tli_check_header(header, (uint64_t)file->found.st_size, is_draft));
    size_t end = tli_header_size(header);
    if (end > (size_t)size) {
        if (!(raw = (uint8_t *)malloc(end))) return tli_no_memory();
        size = pread(tli_number(&file->fd), raw, end, 0);
    }
    bool is_whole =
        size >= (ssize_t)end && (is_draft || tli_crc32(raw + 16, end - 16) == header->checksum);
    tl_status status = is_whole ? tli_new_object(header->manifest_size, 0, &file->object)
                                : tli_damaged("its header fails its checksum");
    if (!status) {
        size_t name_size = TLI_MIN(header->name_size, TLI_NAME_BYTES);
        memcpy(file->name, raw + TLI_PREFIX_BYTES, name_size), file->name[name_size] = 0;
        memcpy(file->object->packed, raw + end - header->manifest_size, header->manifest_size);
        for (int i = 0; i < 32; i++)
            file->id[i] = "0123456789abcdef"[header->id[i / 2] >> (i % 2 ? 0 : 4) & 15];
        file->id[32] = 0;
    }
    if (raw != first) free(raw);
    return status;
}

static inline bool tli_is_at(const tli_file *file, const char *path) {
    struct stat now;
    return !stat(path, &now) && now.st_ino == file->found.st_ino;
}

/* Open a path and read its header. TL_NOT_FOUND has no message yet. Close the file either way. */
static inline tl_status tli_open_file(const tl_store *store, const char *path, double timeout,
                                      tli_file *file) {
    double give_up = 0;
    memset(file, 0, sizeof *file);
    for (int denials = 0;; tli_close(&file->fd)) {
        if (tli_open(&file->fd, path, O_RDONLY | O_NONBLOCK | TLI_O_NOFOLLOW)) {
            TLI_TRY(tli_stat(&file->fd, &file->found));
            /* Between the look-up and the open the file may have been freed and reused. Now that it
             * is open it cannot be, so the path is checked before the header. */
            if (file->found.st_size <= TLI_SMALL || tli_is_at(file, path))
                return tli_read_header(file, false);
        } else if (errno == ENOENT || errno == ENOTDIR) {
            return TL_NOT_FOUND;
        } else if (errno ==
                   EACCES) { /* a file that was just taken for reuse is closed to other users */
            if (++denials == 8) return tli_denied(store);
        } else if (errno ==
                   EAGAIN) { /* the service keeps a lease for microseconds, unless it is stopped */
            if (!(give_up > 0)) give_up = tli_now() + (timeout > 0 ? TLI_MIN(timeout + 1, 5) : 5);
            if (tli_now() > give_up)
                return TLI_FAIL(TL_BUSY,
                                "the service holds a lease on this tensor and does not let go; "
                                "if it is stopped, continue or kill it");
            tli_pause(0.0001);
        } else {
            return errno == ELOOP ? tli_damaged("its file is a symbolic link")
                                  : tli_system("open a file of the store");
        }
    }
}

/* Replace the file with the one that the service gives for its id: a spilled object, or a draft. */
static inline tl_status tli_open_by_service(tl_store *store, int tag, double timeout,
                                            tli_file *file) {
    tli_exchange x;
    tli_close_file(file);
    tli_begin(&x, store, timeout > 0 ? tli_now() + timeout : 0, 1);
    tli_pack_text(tli_request(&x, tag, 1), file->id);
    tl_status status = tli_ask(&x, 1);
    tli_move(&file->fd, &x.fds[0]);
    TLI_TRY(tli_end(&x, status));
    TLI_TRY(tli_stat(&file->fd, &file->found));
    status = tli_read_header(file, tag == TLI_OPEN_DRAFT);
    bool has_no_data = status == TLI_NOT_YET || (!status && file->header.flags & TLI_SPILLED);
    return has_no_data ? tli_damaged("the service handed over a file with no data") : status;
}

/* A base that is missing gives TL_NOT_FOUND: its link was freed just as that was opened. */
static inline tl_status tli_map_base(const tl_store *store, tli_base *base) {
    char path[TLI_PATH_BYTES];
    tli_file file;
    tl_status status = tli_open_file(store, tli_path(path, store, "objects", base->id), 0, &file);
    if (status == TLI_NOT_YET || (!status && strcmp(file.id, base->id))) status = TL_NOT_FOUND;
    if (!status && file.found.st_size < base->size)
        status = tli_damaged("it links past the end of an object");
    if (!status) status = tli_map(&base->mapping, &file.fd, (size_t)base->size, store->sealed);
    tli_close_file(&file);
    return status;
}

/* The mapping is what holds the file from now on. A link needs one too, though it has no data. */
static inline tl_status tli_map_file(const tl_store *store, tli_file *file, tli_access access) {
    tli_object *object = file->object;
    TLI_TRY(tli_map(&object->mapping, &file->fd, (size_t)file->found.st_size, access));
    object->data = object->mapping.address + tli_aligned(tli_header_size(&file->header));
    object->data_size = file->header.data_size;
    object->version = file->header.version;
    object->is_writable = access == TLI_WRITABLE;
    TLI_TRY(tli_decode(object, file->header.flags & TLI_LINK));
    for (uint64_t i = 0; i < object->manifest.base_count; i++)
        TLI_TRY(tli_map_base(store, &object->manifest.bases[i]));
    return TL_OK;
}

/* Map the current version of a name. TL_NOT_FOUND has no message yet. Close the file either way. */
static inline tl_status tli_open_name(tl_store *store, const char *name, double timeout,
                                      tli_file *file) {
    char path[TLI_PATH_BYTES];
    for (tli_path(path, store, "names", name);; tli_close_file(file)) {
        tl_status status = tli_open_file(store, path, timeout, file);
        if (status) return status == TLI_NOT_YET ? tli_damaged("its header was erased") : status;
        if (file->header.expires > 0 && file->header.expires <= tli_clock(TLI_REALTIME))
            return TL_NOT_FOUND;
        if (file->header.flags & TLI_SPILLED)
            status = tli_open_by_service(store, TLI_RESTORE, timeout, file);
        if (!status) status = tli_map_file(store, file, store->sealed);
        if (status != TL_NOT_FOUND) return status;
        if (tli_is_at(file, path)) /* else it was replaced or deleted meanwhile */
            return file->header.flags & TLI_LINK
                       ? tli_damaged("an object that it links to was removed")
                       : status;
    }
}

/* Return when a name exists, or at the deadline. */
static inline tl_status tli_wait(tli_exchange *x, const char *name, double deadline) {
    tl_status status;
    do {
        double left = deadline - tli_now();
        tli_pack_text(tli_request(x, TLI_WAIT, 2), name);
        tli_pack_seconds(&x->request, TLI_MAX(left, 0), left < 1e9);
        status = tli_call(x, 0);
    } while (tli_retry(x, &status));
    return status;
}

static inline tl_status tl_get(tl_store *store, const char *name, double timeout, tl_value **out) {
    TLI_CLEAR(out);
    TLI_NEED(store && name);
    TLI_TRY(tli_check_name(name));
    TLI_TRY(tli_check_timeout(timeout));
    for (double deadline = tli_now() + timeout, left = timeout;;) {
        tli_file file;
        tl_status status = tli_open_name(store, name, left, &file);
        if (!status) status = tli_value_of(file.object, file.object->manifest.tree, out);
        tli_close_file(&file);
        if (status != TL_NOT_FOUND)
            return status ? TLI_FAIL(status, "'%s': %s", name, tl_error()) : TL_OK;
        TLI_TRY(tli_check_store(store));
        if (tli_now() >= deadline)
            return TLI_FAIL(TL_NOT_FOUND,
                            "no tensor is named '%s' in '%.300s' after %g s; put it first, "
                            "or give a longer timeout",
                            name, store->path, timeout);
        tli_exchange x;
        tli_begin(&x, store, deadline, 0);
        status = tli_end(&x, tli_wait(&x, name, deadline));
        if (status && status != TL_SERVICE_UNAVAILABLE) return status;
        left = deadline - tli_now(), left = TLI_MAX(left, 1e-9);
    }
}

typedef struct tli_handle {
    char id[33];
    uint64_t version, member;
    bool has_member, has_view;
    tli_item origin;
    tli_reader path;
    tli_layout view;
    uint8_t packed[TLI_HANDLE_CHARS / 4 * 3];
} tli_handle;

/* Whether the next of an array's remaining fields is there and is not nil. If so, read it next. */
static inline bool tli_has_field(tli_reader *reader, uint64_t *left) {
    if (!*left) return false;
    --*left;
    return tli_peek(*reader).type != TLI_NIL || !tli_next(reader).type;
}

static inline bool tli_read_handle(const char *text, tli_handle *out) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
    if (strncmp(text = tli_blank(text), "tl1.", 4)) return false;
    size_t length = strspn(text += 4, digits), size = 0;
    if (length + 4 > TLI_HANDLE_CHARS || length % 4 == 1 || *tli_blank(text + length)) return false;
    for (unsigned i = 0, bits = 0; i < length; i++) {
        bits = bits << 6 | (unsigned)(strchr(digits, text[i]) - digits);
        if (i % 4) out->packed[size++] = (uint8_t)(bits >> (6 - 2 * (i % 4)));
    }
    tli_reader reader = tli_reader_of(out->packed, size);
    uint64_t left = tli_array(&reader, 4);
    if (reader.is_bad) return false;
    left -= 4;
    tli_expect(&reader, TLI_STR); /* the store, as its maker saw it */
    tli_id(&reader, out->id);
    tli_skip(&reader, 1); /* the name */
    out->version = tli_count(&reader);
    out->origin.type = TLI_NIL, out->path = tli_reader_of("\x90", 1);
    if (tli_has_field(&reader, &left)) out->origin = tli_expect(&reader, TLI_STR);
    if (tli_has_field(&reader, &left)) out->path = reader, tli_skip(&reader, tli_array(&reader, 0));
    if ((out->has_member = tli_has_field(&reader, &left))) out->member = tli_count(&reader);
    if ((out->has_view = tli_has_field(&reader, &left))) {
        if (tli_array(&reader, 3) != 3) return false;
        out->view.ndim = tli_integers(&reader, out->view.shape);
        if (tli_integers(&reader, out->view.strides) != out->view.ndim) return false;
        out->view.offset = tli_integer(&reader);
    }
    tli_skip(&reader, left);
    return !reader.is_bad && reader.at == reader.end;
}

/* Map the object that a handle names. TL_NOT_FOUND has no message yet. Close the file either
 * way. */
static inline tl_status tli_open_id(tl_store *store, const tli_handle *handle, tli_file *file) {
    char path[TLI_PATH_BYTES];
    struct stat found;
    tl_status status = TL_NOT_FOUND;
    memset(file, 0, sizeof *file);
    if (!handle->version && !stat(tli_path(path, store, "objects", handle->id), &found) &&
        (found.st_mode & 0777) == 0600) {
        strcpy(file->id, handle->id);
        status = tli_open_by_service(store, TLI_OPEN_DRAFT, 0, file);
        if (status != TL_NOT_FOUND)
            return status ? status : tli_map_file(store, file, TLI_WRITABLE);
    }
    for (int look = 0; look < 3 && status == TL_NOT_FOUND;
         look++) /* a spill or a restore may move it */
        status = tli_open_file(
            store, tli_path(path, store, look == 1 ? "stubs" : "objects", handle->id), 0, file);
    if (status == TLI_NOT_YET || (!status && strcmp(file->id, handle->id))) return TL_NOT_FOUND;
    TLI_TRY(status);
    if (file->header.flags & TLI_SPILLED) TLI_TRY(tli_open_by_service(store, TLI_RESTORE, 0, file));
    if ((file->header.flags & (TLI_EVICTABLE | TLI_CACHED)) == TLI_EVICTABLE) {
        tli_fd link = {0, NULL,
                       NULL}; /* opening the name is how the service learns that it is in use */
        tli_open(&link, tli_path(path, store, "names", file->name),
                 O_RDONLY | O_NONBLOCK | TLI_O_NOFOLLOW);
        tli_close(&link);
    }
    return tli_map_file(store, file, store->sealed);
}

/* Go to the member that has just this key, which is a string or an integer. */
static inline bool tli_descend(tli_reader *node, tli_item wanted) {
    tli_item branch = tli_next(node), key = {TLI_COUNT, 0, "", 0};
    for (uint64_t i = 0; branch.type >= TLI_ARRAY && i < branch.number; i++, tli_skip(node, 1)) {
        if (branch.type == TLI_MAP) key = tli_next(node);
        else key.number = i;
        if (key.type != wanted.type || key.number != wanted.number) continue;
        if (key.type != TLI_STR || !memcmp(key.bytes, wanted.bytes, key.number)) return true;
    }
    return false;
}

static inline tl_status tli_select(tli_object *object, tli_handle *handle, tl_value **out) {
    tli_reader node = object->manifest.tree;
    bool is_there = !handle->has_member || handle->member < object->manifest.count;
    for (uint64_t keys = handle->has_member ? 0 : tli_array(&handle->path, 0); keys && is_there;
         keys--)
        is_there = tli_descend(&node, tli_next(&handle->path));
    if (!is_there)
        return TLI_FAIL(TL_NOT_FOUND, "the handle names a member that the object does not have");
    if (!handle->has_member && tli_peek(node).type != TLI_COUNT)
        return tli_value_of(object, node, out);
    uint64_t position = handle->has_member ? handle->member : tli_count(&node);
    return tli_tensor_at(object, position, handle->has_view ? &handle->view : NULL, out);
}

static inline tl_status tli_explain_missing(const tl_store *store, const tli_handle *handle) {
    char text[4 * TLI_PATH_BYTES];
    const char *own = "";
    tli_item origin = handle->origin;
    TLI_TRY(tli_describe(store, text, sizeof text, "\"origin\"", &own));
    if (origin.type == TLI_STR && (*own != '"' || strcspn(own + 1, "\"") != origin.number ||
                                   memcmp(own + 1, origin.bytes, origin.number)))
        return TLI_FAIL(TL_UNSUPPORTED_TYPE,
                        "the handle is of another machine, '%.*s', and C does not fetch; copy "
                        "it here with `tensorlib pull`, and get its name",
                        (int)TLI_MIN(origin.number, 200), origin.bytes);
    return TLI_FAIL(
        TL_NOT_FOUND,
        "version %llu of the handle's object is not in '%.300s': it is another store's, "
        "or it was deleted or replaced and nothing held it; get the name for its current version",
        (unsigned long long)handle->version, store->path);
}

static inline tl_status tl_attach(tl_store *store, const char *handle, tl_value **out) {
    TLI_CLEAR(out);
    TLI_NEED(store && handle);
    tli_handle read;
    tli_file file;
    if (!tli_read_handle(handle, &read))
        return TLI_FAIL(TL_INVALID_INPUT,
                        "'%.60s' is not a handle; pass str(tensor.handle) whole, or use "
                        "tl_get for a name",
                        handle);
    tl_status status = tli_open_id(store, &read, &file);
    if (status == TL_NOT_FOUND) status = tli_explain_missing(store, &read);
    else if (!status) status = tli_select(file.object, &read, out);
    tli_close_file(&file);
    return status;
}

/* =================================================================================================
 * Writing: puts and drafts
 * ============================================================================================== */

/* Some checked tensors, laid out one after another, each on a multiple of 64 bytes. */
typedef struct tli_plan {
    const tl_tensor *tensors;
    size_t count;
    uint64_t data_size;
    tli_writer manifest; /* which its owner frees, even if planning fails */
    size_t tree_end;     /* where the manifest's metadata begins */
} tli_plan;

static inline uint64_t tli_size_of(const tl_tensor *tensor) {
    return (uint64_t)tli_nbytes(tensor->shape, tensor->ndim, tl_itemsize(tensor->dtype));
}

static inline bool tli_is_compact(const tl_tensor *tensor, bool is_column_major) {
    if (!tensor->strides || !tli_size_of(tensor)) return !is_column_major;
    int64_t step = 1;
    for (int i = 0; i < tensor->ndim; i++) {
        int axis = is_column_major ? i : tensor->ndim - 1 - i;
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != step) return false;
        step *= tensor->shape[axis];
    }
    return true;
}

/* Whether its bytes are stored just as they lie. */
static inline bool tli_is_plain(const tl_tensor *tensor) {
    return tli_is_compact(tensor, false) || tli_is_compact(tensor, true);
}

static inline tl_status tli_check_tensor(const tl_tensor *tensor, bool needs_data) {
    if (!tl_itemsize(tensor->dtype))
        return TLI_FAIL(TL_UNSUPPORTED_TYPE, "%d is not a dtype; use one such as TL_FLOAT32",
                        (int)tensor->dtype);
    if (tensor->ndim > TLI_RANK)
        return TLI_FAIL(TL_LIMIT_EXCEEDED, "a tensor has at most %d axes, not %d", TLI_RANK,
                        tensor->ndim);
    if (tensor->ndim < 0 || (tensor->ndim && !tensor->shape) || tli_size_of(tensor) >> 62)
        return TLI_FAIL(TL_INVALID_INPUT,
                        "a tensor's shape is missing, negative or too large to address; "
                        "give `ndim` lengths from 0 up");
    if (needs_data && !tensor->data && tli_size_of(tensor))
        return TLI_FAIL(TL_INVALID_INPUT, "a tensor that has elements needs `data`, which is NULL");
    return TL_OK;
}

static inline int tli_compare_keys(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Of two members with one key, a reader would see only the last. */
static inline tl_status tli_check_keys(const tl_tensor *tensors, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const char *p = tensors[i].key;
        while (p && *p && tli_utf8(p)) p += tli_utf8(p);
        if (!p || *p)
            return TLI_FAIL(TL_INVALID_INPUT, "member %zu of the bundle needs a key, in UTF-8", i);
    }
    const char **keys = (const char **)malloc((count + 1) * sizeof *keys), *repeated = NULL;
    if (!keys) return tli_no_memory();
    for (size_t i = 0; i < count; i++) keys[i] = tensors[i].key;
    qsort(keys, count, sizeof *keys, tli_compare_keys);
    for (size_t i = 1; i < count; i++)
        if (!strcmp(keys[i - 1], keys[i])) repeated = keys[i];
    free(keys);
    return repeated ? TLI_FAIL(TL_INVALID_INPUT, "two members have the key '%.200s'; rename one",
                               repeated)
                    : TL_OK;
}

/* Write, or write again, all of the manifest that follows the tree. */
static inline tl_status tli_set_metadata(tli_plan *plan, const char *metadata) {
    tli_writer *manifest = &plan->manifest;
    if (metadata && strlen(metadata) > TLI_METADATA_BYTES)
        return TLI_FAIL(TL_LIMIT_EXCEEDED,
                        "the metadata is over the limit of 1 MiB; put large values in a bundle");
    if (metadata && !tli_is_json_object(metadata, NULL, NULL))
        return TLI_FAIL(TL_INVALID_INPUT,
                        "the metadata '%.60s' is not a JSON object in UTF-8, with finite numbers "
                        "and at most %d levels; correct it, or pass NULL",
                        metadata, TLI_NESTING);
    manifest->size = plan->tree_end;
    tli_pack_bytes(manifest, TLI_BIN, metadata ? metadata : "", metadata ? strlen(metadata) : 0);
    tli_pack_text(manifest, "cpu");
    tli_pack_nil(manifest);
    tli_pack_size(manifest, TLI_MAP, 0);
    if (manifest->is_bad) return tli_no_memory();
    if (manifest->size <= TLI_HEADER_BYTES) return TL_OK;
    return TLI_FAIL(TL_LIMIT_EXCEEDED,
                    "the keys and shapes are over the limit of 16 MiB; split the bundle");
}

static inline tl_status tli_make_plan(tli_plan *plan, const tl_tensor *tensors, size_t count,
                                      bool needs_data, const char *metadata) {
    tli_writer *manifest = &plan->manifest;
    memset(plan, 0, sizeof *plan);
    plan->tensors = tensors, plan->count = count;
    if (count > TLI_TENSORS)
        return TLI_FAIL(TL_LIMIT_EXCEEDED, "a bundle holds at most %d tensors; split it",
                        TLI_TENSORS);
    bool is_bundle = count != 1 || tensors->key;
    if (is_bundle) TLI_TRY(tli_check_keys(tensors, count));
    tli_pack_size(manifest, TLI_ARRAY, 6);
    tli_pack_size(manifest, TLI_ARRAY, count);
    for (size_t i = 0; i < count; i++) {
        const tl_tensor *tensor = &tensors[i];
        TLI_TRY(tli_check_tensor(tensor, needs_data));
        tli_pack_size(manifest, TLI_ARRAY, 4);
        tli_pack_text(manifest, tl_dtype_name(tensor->dtype));
        tli_pack_size(manifest, TLI_ARRAY, (size_t)tensor->ndim);
        for (int axis = 0; axis < tensor->ndim; axis++)
            tli_pack_count(manifest, (uint64_t)tensor->shape[axis]);
        tli_pack_count(manifest, tli_aligned(plan->data_size));
        tli_pack_truth(manifest, tli_is_compact(tensor, true) && !tli_is_compact(tensor, false));
        if ((plan->data_size = tli_aligned(plan->data_size) + tli_size_of(tensor)) >> 62)
            return TLI_FAIL(TL_LIMIT_EXCEEDED,
                            "the value has more bytes than this machine can address");
    }
    if (is_bundle) tli_pack_size(manifest, TLI_MAP, count);
    for (size_t i = 0; i < count; i++) {
        if (is_bundle) tli_pack_text(manifest, tensors[i].key);
        tli_pack_count(manifest, i);
    }
    plan->tree_end = manifest->size;
    return tli_set_metadata(plan, metadata);
}

/* Copy a tensor that has elements, from an axis on, in row-major order. Gives the end of the
 * copy. */
static inline uint8_t *tli_gather(uint8_t *to, const uint8_t *from, const tl_tensor *tensor,
                                  int axis) {
    size_t size = tl_itemsize(tensor->dtype);
    int64_t length = tensor->shape[axis],
            step = length > 1 ? tensor->strides[axis] * (int64_t)size : 0;
    if (axis + 1 == tensor->ndim && step == (int64_t)size) size *= (size_t)length, length = 1;
    for (int64_t i = 0; i < length; i++) {
        if (axis + 1 < tensor->ndim) to = tli_gather(to, from + i * step, tensor, axis + 1);
        else memcpy(to, from + i * step, size), to += size;
    }
    return to;
}

/* Copy the data into memory, with zeros in its gaps. */
static inline void tli_copy_data(uint8_t *data, const tli_plan *plan) {
    uint64_t end = 0;
    for (size_t i = 0; i < plan->count; i++) {
        const tl_tensor *tensor = &plan->tensors[i];
        uint64_t start = tli_aligned(end), size = tli_size_of(tensor);
        memset(data + end, 0, start - end);
        if (size && tli_is_plain(tensor)) memcpy(data + start, tensor->data, size);
        else if (size) tli_gather(data + start, (const uint8_t *)tensor->data, tensor, 0);
        end = start + size;
    }
}

/* A put or a draft: what it stores, where, and the token by which it takes effect only once. */
typedef struct tli_job {
    tli_plan plan;
    char name[TLI_NAME_BYTES + 1], id[33];
    tl_options options;
    uint8_t token[16];
    uint64_t manifest_start, data_start, version;
} tli_job;

/* Free the plan's manifest either way. */
static inline tl_status tli_prepare(tli_job *job, const char *name, const tl_tensor *tensors,
                                    size_t count, bool needs_data, const tl_options *options) {
    memset(job, 0, sizeof *job);
    if (options) job->options = *options;
    TLI_TRY(tli_check_name(name));
    if (!(job->options.ttl >= 0 && job->options.ttl <= 1e10))
        return TLI_FAIL(TL_INVALID_INPUT,
                        "ttl must be a positive number of seconds, or 0 for none; not %g",
                        job->options.ttl);
    TLI_TRY(tli_make_plan(&job->plan, tensors, count, needs_data, job->options.metadata));
    strcpy(job->name, name);
    job->manifest_start = TLI_PREFIX_BYTES + strlen(name);
    job->data_start = tli_aligned(job->manifest_start + job->plan.manifest.size);
    while (getrandom(job->token, sizeof job->token, 0) < 0)
        if (errno != EINTR) return tli_system("get random bytes");
    return TL_OK;
}

/* Begin a request with its token and its target. A held reply brings a descriptor. */
static inline tli_writer *tli_write_request(tli_exchange *x, int tag, size_t more,
                                            const tli_job *job, bool hold) {
    tli_writer *request = tli_request(x, tag, 2 + more);
    tli_pack_bytes(request, TLI_BIN, job->token, sizeof job->token);
    tli_pack_size(request, TLI_ARRAY, 7);
    tli_pack_text(request, job->name);
    tli_pack_truth(request, !job->options.if_absent);
    if (job->options.if_version)
        tli_pack_count(request, TLI_MIN(job->options.if_version, INT64_MAX));
    else tli_pack_nil(request);
    tli_pack_seconds(request, job->options.ttl, job->options.ttl > 0);
    tli_pack_truth(request, job->options.evictable);
    tli_pack_truth(request, false); /* mutable */
    tli_pack_truth(request, hold);
    return request;
}

static inline tl_status tli_read_sealed(tli_exchange *x, tli_job *job) {
    tli_array(&x->reply, 2);
    tli_id(&x->reply, job->id);
    job->version = tli_count(&x->reply);
    return tli_check_reply(x);
}

static inline tl_status tli_put_small(tli_exchange *x, tli_job *job) {
    const tli_plan *plan = &job->plan;
    size_t lead = job->data_start - job->manifest_start;
    tli_writer *request = tli_write_request(x, TLI_PUT, 3, job, false);
    tli_pack_count(request, plan->manifest.size);
    tli_pack_count(request, plan->data_size);
    tli_pack_size(request, TLI_BIN, lead + plan->data_size);
    uint8_t *body = tli_extend(request, lead + plan->data_size);
    if (!body) return tli_no_memory();
    memcpy(memset(body, 0, lead), plan->manifest.bytes, plan->manifest.size);
    tli_copy_data(body + lead, plan);
    TLI_TRY(tli_ask(x, 0));
    return tli_read_sealed(x, job);
}

/* Have a file reserved, and write its manifest. If the job then has a version, an earlier try of it
 * took effect, and there is no file. */
static inline tl_status tli_reserve(tli_exchange *x, tli_job *job, bool is_draft,
                                    struct stat *found) {
    static const uint8_t zeros[64] = {0};
    const tli_writer *manifest = &job->plan.manifest;
    tli_writer *request = tli_write_request(x, TLI_CREATE, 3, job, false);
    tli_pack_count(request, manifest->size);
    tli_pack_count(request, job->plan.data_size);
    tli_pack_truth(request, is_draft);
    TLI_TRY(tli_call(x, is_draft ? 2 : 0));
    tli_array(&x->reply, 4);
    tli_id(&x->reply, job->id);
    tli_skip(&x->reply, 2);
    if (!is_draft && tli_peek(x->reply).type == TLI_ARRAY) return tli_read_sealed(x, job);
    TLI_TRY(tli_check_reply(x));
    if (!tli_is_open(&x->fds[0])) return tli_no_descriptor();
    TLI_TRY(tli_stat(&x->fds[0], found));
    if ((uint64_t)found->st_size < job->data_start + job->plan.data_size)
        return tli_damaged("its file was cut short");
    uint64_t end = job->manifest_start + manifest->size;
    TLI_TRY(tli_write(&x->fds[0], manifest->bytes, manifest->size, job->manifest_start));
    return tli_write(&x->fds[0], zeros, job->data_start - end, end); /* as the file may be reused */
}

static inline tl_status tli_commit(tli_exchange *x, tli_job *job, bool is_draft) {
    tli_writer *request = tli_write_request(x, TLI_SEAL, 2, job, is_draft);
    tli_pack_text(request, job->id);
    tli_pack_truth(request, is_draft);
    TLI_TRY(tli_call(x, is_draft));
    return tli_read_sealed(x, job);
}

static inline tl_status tli_put_large(tli_exchange *x, tli_job *job) {
    const tli_plan *plan = &job->plan;
    struct stat found;
    TLI_TRY(tli_reserve(x, job, false, &found));
    if (job->version) return TL_OK;
    if (plan->count == 1 && plan->data_size &&
        tli_is_plain(plan->tensors)) { /* with no page faults */
        TLI_TRY(tli_write(&x->fds[0], plan->tensors->data, plan->data_size, job->data_start));
    } else {
        tli_mapping window = {NULL, 0};
        TLI_TRY(tli_map_unshared(&window, &x->fds[0], (size_t)found.st_size));
        tli_copy_data(window.address + job->data_start, plan);
        tli_unmap(&window);
    }
    return tli_commit(x, job, false);
}

static inline tl_status tl_put(tl_store *store, const char *name, const tl_tensor *tensors,
                               size_t count, const tl_options *options, uint64_t *version) {
    if (version) *version = 0;
    TLI_NEED(store && name && (tensors || !count));
    tli_job job;
    tl_status status = tli_prepare(&job, name, tensors, count, true, options);
    if (!status) {
        tli_exchange x;
        tli_begin(&x, store, 0, 0);
        if (job.data_start + job.plan.data_size <= TLI_SMALL) status = tli_put_small(&x, &job);
        else do status = tli_put_large(&x, &job);
             while (tli_retry(&x, &status));
        tli_end(&x, status);
    }
    free(job.plan.manifest.bytes);
    if (version && !status) *version = job.version;
    return status;
}

typedef struct tli_draft {
    tli_job job;
    tli_exchange x; /* its own, as the service discards the draft when that connection ends */
    tli_fd reader;
    ino_t inode;
} tli_draft;

static inline void tli_free_draft(tli_draft *draft, tl_status status) {
    if (!draft) return;
    tli_close(&draft->reader);
    tli_end(&draft->x, status);
    tl_close(draft->x.store);
    free(draft->job.plan.manifest.bytes);
    free(draft);
}

/* The object of a draft or a loan. It has no memory yet, unless `room` is the size of its data. */
static inline tl_status tli_planned_object(const tli_plan *plan, size_t room, tli_object **out) {
    TLI_TRY(tli_new_object(plan->manifest.size, room, out));
    memcpy((*out)->packed, plan->manifest.bytes, plan->manifest.size);
    (*out)->data_size = plan->data_size, (*out)->is_writable = true;
    return TL_OK;
}

static inline tl_status tli_open_draft(tli_draft *draft, tl_value **out) {
    tli_exchange *x = &draft->x;
    tli_object *object;
    struct stat found;
    TLI_TRY(tli_reserve(x, &draft->job, true, &found));
    TLI_TRY(tli_planned_object(&draft->job.plan, 0, &object));
    tl_status status = tli_map(&object->mapping, &x->fds[0], (size_t)found.st_size, TLI_WRITABLE);
    if (status) return tli_let_go(object), status;
    object->data = object->mapping.address + draft->job.data_start;
    draft->inode = found.st_ino;
    tli_move(&draft->reader, &x->fds[1]);
    tli_close_reply(x);
    return tli_root(object, out);
}

static inline tl_status tl_create(tl_store *store, const char *name, const tl_tensor *tensors,
                                  size_t count, const tl_options *options, tl_value **out) {
    TLI_CLEAR(out);
    TLI_NEED(store && name && (tensors || !count));
    tli_draft *draft = (tli_draft *)malloc(sizeof *draft);
    if (!draft) return tli_no_memory();
    memset(&draft->reader, 0, sizeof draft->reader);
    tli_begin(&draft->x, tli_hold_store(store), 0, 0);
    tl_status status = tli_prepare(&draft->job, name, tensors, count, false, options);
    if (!status) do status = tli_open_draft(draft, out);
                 while (tli_retry(&draft->x, &status));
    if (status) tli_free_draft(draft, status);
    else ((tli_value *)*out)->draft = draft;
    return status;
}

/* Pointers into the object stay valid, and reach the file only if it is writable. */
static inline tl_status tli_set_access(tli_object *object, const tli_fd *fd, tli_access access) {
    TLI_TRY(tli_remap(&object->mapping, fd, access));
    __atomic_store_n(&object->is_writable, access == TLI_WRITABLE, __ATOMIC_RELAXED);
    return TL_OK;
}

static inline tl_status tli_seal_once(tli_draft *draft, tli_object *object) {
    struct stat found;
    TLI_TRY(tli_commit(&draft->x, &draft->job, true));
    TLI_TRY(tli_stat(&draft->x.fds[0], &found));
    if (found.st_ino == draft->inode) return TL_OK;
    return tli_set_access(object, &draft->x.fds[0], draft->x.store->sealed); /* a copy was sealed */
}

/* Make a draft writable again after its seal failed. That fails in turn if it was sealed after
 * all. */
static inline tl_status tli_reopen(tli_draft *draft, tli_object *object, tl_status failure) {
    char reason[sizeof tli_message];
    strcpy(reason, tli_message);
    tli_pack_text(tli_request(&draft->x, TLI_OPEN_DRAFT, 1), draft->job.id);
    bool is_open = failure != TL_SERVICE_UNAVAILABLE && !tli_ask(&draft->x, 1) &&
                   !tli_set_access(object, &draft->x.fds[0], TLI_WRITABLE);
    tli_close_reply(&draft->x);
    return TLI_FAIL(failure, "%s%s", reason,
                    is_open ? "" : ". The draft takes no more writes; seal it again to publish it");
}

static inline tl_status tl_seal(tl_value *draft) {
    TLI_NEED(draft);
    tli_value *value = (tli_value *)draft;
    tli_draft *own = value->draft;
    if (value->is_sealed) return TL_OK;
    if (!own || !tli_is_open(&own->reader))
        return TLI_FAIL(TL_INVALID_INPUT,
                        "only what tl_create gave can be sealed, by the process that created it");
    /* Only the service can make the draft writable again, so first see that it is there. */
    TLI_TRY(tli_wait(&own->x, own->job.name, 0));
    TLI_TRY(tli_set_access(value->object, &own->reader, own->x.store->sealed));
    tl_status status;
    do status = tli_seal_once(own, value->object);
    while (tli_retry(&own->x, &status));
    if (status) return status == TL_NOT_FOUND ? status : tli_reopen(own, value->object, status);
    __atomic_store_n(&value->object->version, draft->version = own->job.version, __ATOMIC_RELAXED);
    value->is_sealed = true, value->draft = NULL;
    tli_free_draft(own, TL_OK);
    return TL_OK;
}

/* =================================================================================================
 * A channel's members: joining, waking and waiting
 * ============================================================================================== */

#define TLI_PAUSE 0.1   /* the longest sleep, as whoever was to ring the bell may have died */
#define TLI_SPIN 0.0001 /* less than sleeping and waking take */
#define TLI_PROBE 0.02  /* between looks for members that have ended */
#define TLI_RETURNED 1  /* the owner of a claim that is to go out again */

/* A sender, a subscriber or a worker. It lives for as long as its bell is open. */
typedef struct tli_member {
    tl_store *store;
    char channel[33];
    tli_ring ring;
    tli_mapping mapping, claims;
    uint64_t next, named; /* a subscriber's next message, and a worker's subscription */
    bool is_writer;
    unsigned char lock; /* the one lock of the channel that it ever takes */
    unsigned spins_to_skip, spin_backoff;
    double next_probe;
    tli_fd bell, bells[TLI_MEMBERS]; /* those of the others, by entry */
    uint64_t bell_ids[TLI_MEMBERS];
} tli_member;

static inline tl_status tli_overwritten(void) {
    return TLI_FAIL(TL_DAMAGED,
                    "a file of the channel was overwritten or cut short; delete the channel");
}

static inline tl_status tli_map_area(tli_mapping *out, const tli_fd *fd, size_t least,
                                     bool is_writer) {
    struct stat found;
    TLI_TRY(tli_stat(fd, &found));
    if ((size_t)found.st_size < least) return tli_overwritten();
    /* A private mapping follows its file for as long as it is never written to. */
    TLI_TRY(tli_map(out, fd, (size_t)found.st_size, is_writer ? TLI_WRITABLE : TLI_READ_ONLY));
    out->size = (size_t)found.st_size;
    return TL_OK;
}

/* Send the request to join, and take what its reply brings. */
static inline tl_status tli_enter(tli_member *member, tli_exchange *x, bool is_worker) {
    TLI_TRY(tli_ask(x, 2 + is_worker));
    tli_array(&x->reply, 5);
    tli_skip(&x->reply, 2);
    uint64_t id = tli_count(&x->reply);
    member->next = tli_count(&x->reply);
    member->named = tli_count(&x->reply);
    if (is_worker != (member->named != 0)) tli_spoil(&x->reply);
    TLI_TRY(tli_check_reply(x));
    TLI_TRY(tli_map_area(&member->mapping, &x->fds[1], 1, member->is_writer));
    int problem = tli_ring_open(&member->ring, member->mapping.address, member->mapping.size, id);
    if (problem > 0)
        return TLI_FAIL(TL_DAMAGED,
                        "the channel has a later format; build with a newer tensorlib.h");
    if (problem) return tli_overwritten();
    member->lock = TLI_SENDERS_LOCK;
    if (is_worker) {
        TLI_TRY(
            tli_map_area(&member->claims, &x->fds[2], (size_t)TLI_CLAIMS * TLI_SLOT_BYTES, true));
        member->lock = (unsigned char)(TLI_FIRST_BLOCK_LOCK +
                                       tli_ring_block_number(&member->ring, member->named));
    }
    tli_move(&member->bell, &x->fds[0]);
    return TL_OK;
}

/* With no `kind` it only listens, as a user who may not write. Leave either way. */
static inline tl_status tli_join(tli_member *member, const char *kind, const char *name,
                                 unsigned max_attempts) {
    tli_exchange x;
    tli_begin(&x, member->store, 0, 0);
    tli_writer *request = tli_request(&x, kind ? TLI_JOIN : TLI_LISTEN,
                                      !kind          ? 2
                                      : !name        ? 3
                                      : max_attempts ? 5
                                                     : 4);
    tli_pack_text(request, member->channel);
    if (kind) tli_pack_text(request, kind);
    tli_pack_count(request, (uint64_t)getpid());
    if (name) tli_pack_text(request, name);
    if (max_attempts) tli_pack_count(request, max_attempts);
    member->is_writer = kind != NULL;
    return tli_end(&x, tli_enter(member, &x, name != NULL));
}

static inline uint64_t tli_field(const tli_member *member, uint64_t entry, int field) {
    return tli_load(tli_ring_entry(&member->ring, entry) + field);
}

static inline tl_status tli_check_member(const tli_member *member) {
    if (!member->is_writer && !member->ring.bytes)
        return TLI_FAIL(TL_ACCESS_DENIED, "this user may only subscribe to the channel; run this "
                                          "program in the service's --write-group");
    if (!tli_is_open(&member->bell))
        return TLI_FAIL(TL_INVALID_INPUT, "this end of the channel belongs to the process that "
                                          "forked this one; open the channel or subscribe again");
    if (tli_load(member->ring.bytes + TLI_AT_DELETED))
        return TLI_FAIL(TL_NOT_FOUND, "the channel was deleted; open it again");
    if (member->named && tli_field(member, member->named, TLI_ENTRY_KIND) != TLI_NAMED)
        return TLI_FAIL(TL_NOT_FOUND, "the subscription was removed; subscribe again");
    return TL_OK;
}

/* False only if that member has surely ended. The socket is open if it can be rung. */
static inline bool tli_connect_bell(const tli_member *member, uint64_t id, tli_fd *socket) {
    char folder[TLI_PATH_BYTES], name[64];
    snprintf(name, sizeof name, "%s.bell.%llx", member->channel, (unsigned long long)id);
    return tli_connect(socket, SOCK_DGRAM, tli_path(folder, member->store, "channels", ""), name) ||
           (errno != ECONNREFUSED && errno != ENOENT);
}

/* Note whether an entry's member has ended. Its id is read before its kind, so a named
 * subscription, which has no bell, never passes for a member that had the entry before it. */
static inline void tli_probe(tli_member *member, unsigned entry) {
    uint64_t id = tli_field(member, entry, TLI_ENTRY_ID),
             kind = tli_field(member, entry, TLI_ENTRY_KIND);
    tli_fd socket = {0, NULL, NULL};
    if (kind == TLI_FREE || kind == TLI_NAMED || id == member->ring.ended[entry]) return;
    if (!tli_connect_bell(member, id, &socket)) member->ring.ended[entry] = id;
    tli_close(&socket);
}

static inline void tli_probe_all(tli_member *member, uint64_t kind, bool is_urgent) {
    double now = tli_now();
    if (!is_urgent && now < member->next_probe) return;
    member->next_probe = now + TLI_PROBE;
    for (unsigned entry = 0; entry < tli_ring_used(&member->ring); entry++)
        if (tli_field(member, entry, TLI_ENTRY_KIND) == kind) tli_probe(member, entry);
}

/* Ring those that sleep. If that fails, they sleep for one pause at most. */
static inline void tli_wake(tli_member *member, int table) {
    unsigned entry = 0;
    for (uint64_t id; member->is_writer && (id = tli_ring_sleeper(&member->ring, table, &entry));) {
        tli_fd *bell = &member->bells[id & 0xFF];
        if (member->bell_ids[id & 0xFF] != id) {
            tli_close(bell);
            bool may_work_later = tli_connect_bell(member, id, bell) && !tli_is_open(bell);
            member->bell_ids[id & 0xFF] = may_work_later ? 0 : id;
        }
        if (tli_is_open(bell)) send(tli_number(bell), "", 1, MSG_NOSIGNAL);
    }
}

static inline void tli_leave(tli_member *member) {
    if (tli_is_open(&member->bell) && member->is_writer) {
        tli_store(tli_ring_entry(&member->ring, member->ring.member) + TLI_ENTRY_KIND, TLI_LEFT);
        tli_wake(member, TLI_AT_FOR_ROOM);
    }
    tli_close(&member->bell);
    for (int i = 0; i < TLI_MEMBERS; i++) tli_close(&member->bells[i]);
    tli_unmap(&member->mapping);
    tli_unmap(&member->claims);
    tl_close(member->store);
}

/* The state of a loop that makes an attempt and then calls `tli_again`. */
typedef struct tli_waiter {
    tli_member *member;
    int table; /* which says what it waits for */
    double deadline, spin_end, locked_since;
    bool has_begun, has_flag, may_sleep;
    bool is_last; /* the next attempt must look for members that have ended */
} tli_waiter;

static inline tli_waiter tli_waiter_for(tli_member *member, int table, double deadline) {
    tli_waiter waiter = {member, table, deadline, 0, 0, false, false, false, false};
    return waiter;
}

/* Whether to go on watching the ring. Where that fails, as on a busy machine, it is ever rarer. */
static inline bool tli_spin(tli_waiter *waiter, double now) {
    tli_member *member = waiter->member;
    if (!waiter->has_begun && now < waiter->deadline) {
        if (member->spins_to_skip) member->spins_to_skip--;
        else waiter->spin_end = TLI_MIN(waiter->deadline, now + TLI_SPIN);
    }
    waiter->has_begun = true;
    if (now < waiter->spin_end) {
        sched_yield(); /* the other end may be waiting for this very core */
        return true;
    }
    if (waiter->spin_end > 0) {
        member->spins_to_skip = member->spin_backoff;
        member->spin_backoff = TLI_MIN(2 * member->spin_backoff + 1, 31);
        waiter->spin_end = 0;
    }
    return false;
}

/* Calls take turns: one sets the flag, so that the attempt after it is the last look, and the next
 * sleeps. The bell is emptied first, or a ring that the flag causes could be among those read. */
static inline void tli_doze(tli_waiter *waiter, double now) {
    tli_member *member = waiter->member;
    char byte;
    if (waiter->may_sleep) {
        tli_poll(tli_number(&member->bell), -1, TLI_MIN(waiter->deadline, now + TLI_PAUSE));
    } else {
        while (recv(tli_number(&member->bell), &byte, 1, MSG_DONTWAIT) > 0) {}
        if ((waiter->has_flag = member->is_writer))
            tli_ring_flag(&member->ring, waiter->table, TLI_ASLEEP);
        tli_fence();
    }
    waiter->may_sleep = !waiter->may_sleep;
}

/* Whether to make another attempt, once there is reason to. TLI_NOT_YET is left at the deadline. */
static inline bool tli_again(tli_waiter *waiter, tl_status *status) {
    tli_member *member = waiter->member;
    if (*status == TLI_LOCKED || (*status == TLI_NOT_YET && !waiter->is_last)) {
        double now = tli_now();
        if (*status != TLI_LOCKED) waiter->locked_since = 0;
        else if (!(waiter->locked_since > 0)) waiter->locked_since = now;
        if (tli_spin(waiter, now)) return true;
        if (*status != TLI_LOCKED) {
            if (now < waiter->deadline) tli_doze(waiter, now);
        } else if (now < TLI_MAX(waiter->deadline, waiter->locked_since + 1)) {
            tli_pause(TLI_MIN((now - waiter->locked_since) / 4, TLI_PAUSE));
            int rival = tli_ring_rival(&member->ring, member->lock);
            if (rival >= 0) tli_probe(member, (unsigned)rival);
        } else {
            *status = TLI_FAIL(TL_BUSY, "another process holds a lock of the channel and does not "
                                        "let go; if it is stopped, continue or kill it");
        }
        waiter->is_last = tli_now() >= waiter->deadline;
        if (*status != TL_BUSY) return true;
    }
    if (waiter->spin_end > 0) member->spin_backoff = 0;
    if (waiter->has_flag) tli_ring_flag(&member->ring, waiter->table, 0);
    return false;
}

static inline tl_status tli_take_turn(tli_member *member) {
    return tli_ring_try_lock(&member->ring, member->lock) < 0 ? TL_OK : TLI_LOCKED;
}

/* This lock belongs to the open file, so it lasts as long as any descriptor or mapping of that. */
static inline bool tli_lock_file(const tli_fd *fd, short type) {
    struct flock request;
    memset(&request, 0, sizeof request);
    request.l_type = type;
    request.l_len = 1;
    return !fcntl(tli_number(fd), TLI_OFD_SETLK, &request);
}

/* Open a message file, so that nobody reuses it while it is mapped. Close it either way. */
static inline tl_status tli_open_held(const tli_member *member, uint64_t number, tli_fd *fd) {
    char path[TLI_PATH_BYTES], name[64];
    snprintf(name, sizeof name, "%s.message.%llx", member->channel, (unsigned long long)number);
    if (!tli_open(fd, tli_path(path, member->store, "channels", name), O_RDONLY | TLI_O_NOFOLLOW))
        return errno == ENOENT ? tli_damaged("its file was removed")
                               : tli_system("open a message's file");
    if (tli_lock_file(fd, F_RDLCK)) return TL_OK;
    return errno == EAGAIN ? TLI_LOCKED : tli_system("lock a message's file");
}

/* =================================================================================================
 * Sending and lending
 * ============================================================================================== */

/* A file for large messages that a sender keeps open. While it has a lock, nobody else reuses
 * it. */
typedef struct tli_message_file {
    uint64_t number, size;
    tli_fd fd;
    tli_mapping mapping;
    struct tli_message_file *next;
} tli_message_file;

struct tl_channel {
    tli_member member;
    uint64_t limit;          /* there is room for every message with a lower number */
    tli_message_file *files; /* those with no lock, the last used first */
};

/* Free a file and all that follow it. */
static inline void tli_drop_files(tli_message_file *file) {
    for (tli_message_file *next; file; file = next) {
        next = file->next;
        if (tli_is_open(&file->fd)) tli_unmap(&file->mapping); /* a forked child has neither */
        tli_close(&file->fd);
        free(file);
    }
}

static inline tl_status tli_find_channel(tli_member *member, int tag, const char *name,
                                         unsigned depth) {
    tli_exchange x;
    tli_begin(&x, member->store, 0, 0);
    tli_pack_text(tli_request(&x, tag, 2), name);
    if (depth) tli_pack_count(&x.request, depth);
    else tli_pack_nil(&x.request);
    tl_status status = tli_ask(&x, 0);
    if (status) return tli_end(&x, status);
    tli_array(&x.reply, 2);
    tli_id(&x.reply, member->channel);
    return tli_end(&x, tli_check_reply(&x));
}

static inline tl_status tl_channel_open(tl_store *store, const char *name, unsigned depth,
                                        tl_channel **out) {
    TLI_CLEAR(out);
    TLI_NEED(store && name);
    TLI_TRY(tli_check_name(name));
    if (depth > TLI_DEPTH)
        return TLI_FAIL(TL_LIMIT_EXCEEDED, "depth can be at most %d, not %u", TLI_DEPTH, depth);
    tl_channel *channel = (tl_channel *)calloc(1, sizeof *channel);
    if (!channel) return tli_no_memory();
    tli_member *member = &channel->member;
    member->store = tli_hold_store(store);
    tl_status status = tli_find_channel(member, TLI_OPEN_CHANNEL, name, depth);
    if (!status) status = tli_join(member, "sender", NULL, 0);
    else if (status == TL_ACCESS_DENIED)
        status = tli_find_channel(member, TLI_FIND_CHANNEL, name, depth);
    if (status) tl_channel_close(channel);
    else *out = channel;
    return status;
}

static inline void tl_channel_close(tl_channel *channel) {
    if (!channel) return;
    tli_drop_files(channel->files);
    tli_leave(&channel->member);
    free(channel);
}

static inline tl_status tli_check_sender(const tli_member *member) {
    TLI_TRY(tli_check_member(member));
    if (!tli_load(member->ring.bytes + TLI_AT_FINISHED)) return TL_OK;
    return TLI_FAIL(TL_END_OF_STREAM,
                    "the channel was finished; to send again, delete it and open it anew");
}

static inline tl_status tli_has_room(tl_channel *channel, bool is_last) {
    const tli_ring *ring = &channel->member.ring;
    TLI_TRY(tli_check_sender(&channel->member));
    uint64_t head = tli_ring_head(ring);
    if (head >> 63) return tli_overwritten();
    for (int look = 0; look < 2 && head >= channel->limit; look++) {
        if (look) tli_probe_all(&channel->member, TLI_LOSSLESS, is_last);
        channel->limit = tli_ring_oldest_unread(ring) + ring->depth;
    }
    return head < channel->limit ? TL_OK : TLI_NOT_YET;
}

/* Name the subscription that is furthest behind. */
static inline tl_status tli_full(const tli_member *member) {
    const tli_ring *ring = &member->ring;
    char who[400] = "a subscriber that has just left was behind; try again";
    uint64_t oldest = UINT64_MAX;
    for (unsigned entry = 0; entry < tli_ring_used(ring); entry++) {
        uint64_t kind = tli_field(member, entry, TLI_ENTRY_KIND),
                 cursor = tli_field(member, entry, TLI_ENTRY_CURSOR);
        if ((kind != TLI_NAMED && kind != TLI_LOSSLESS) || cursor >= oldest ||
            tli_ring_has_ended(ring, entry))
            continue;
        oldest = cursor;
        if (kind == TLI_NAMED)
            snprintf(who, sizeof who,
                     "the subscription '%.200s' is behind; give it more workers, or remove it",
                     (const char *)tli_ring_block(ring, entry));
        else
            snprintf(who, sizeof who,
                     "the subscriber in process %llu is behind; make it read faster, or let it "
                     "subscribe as lossy",
                     (unsigned long long)tli_field(member, entry, TLI_ENTRY_PID));
    }
    return TLI_FAIL(TL_QUEUE_FULL, "the channel '%.200s' is full, as %s",
                    (const char *)ring->bytes + TLI_AT_NAME, who);
}

/* It may be gone again by the time that a message is ready. */
static inline tl_status tli_wait_for_room(tl_channel *channel, double deadline) {
    tli_waiter waiter = tli_waiter_for(&channel->member, TLI_AT_FOR_ROOM, deadline);
    tl_status status;
    do status = tli_has_room(channel, waiter.is_last);
    while (tli_again(&waiter, &status));
    return status == TLI_NOT_YET ? tli_full(&channel->member) : status;
}

static inline tl_status tli_try_send(tl_channel *channel, const tli_plan *plan, uint64_t file,
                                     bool is_last) {
    const tli_ring *ring = &channel->member.ring;
    TLI_TRY(tli_has_room(channel, is_last));
    TLI_TRY(tli_take_turn(&channel->member));
    tl_status status = tli_has_room(channel, false);
    if (!status) {
        uint64_t head = tli_ring_head(ring);
        uint8_t *body = tli_ring_begin(ring, head);
        if (!file) tli_copy_data(body, plan);
        if (plan->manifest.size <= TLI_INLINE_BYTES)
            memcpy(body + (file ? 0 : plan->data_size), plan->manifest.bytes, plan->manifest.size);
        tli_ring_commit(ring, head, file, plan->data_size, plan->manifest.size);
    }
    tli_ring_unlock(ring);
    if (!status) tli_wake(&channel->member, TLI_AT_FOR_MESSAGE);
    return status;
}

/* Send a message whose data is in a file, or with a `file` of 0 one that fits a slot. */
static inline tl_status tli_send_slot(tl_channel *channel, const tli_plan *plan, uint64_t file,
                                      double deadline) {
    tli_waiter waiter = tli_waiter_for(&channel->member, TLI_AT_FOR_ROOM, deadline);
    tl_status status;
    do status = tli_try_send(channel, plan, file, waiter.is_last);
    while (tli_again(&waiter, &status));
    return status == TLI_NOT_YET ? tli_full(&channel->member) : status;
}

/* One of the sender's own files that nobody needs or holds, with a shared lock; or NULL. */
static inline tli_message_file *tli_reuse(tl_channel *channel, uint64_t size) {
    const tli_ring *ring = &channel->member.ring;
    for (tli_message_file **link = &channel->files, *file; (file = *link);) {
        struct stat found;
        bool is_taken = false, is_freed = false;
        if (size <= file->size && file->size <= 2 * size && !tli_ring_needs(ring, file->number) &&
            tli_lock_file(&file->fd, F_WRLCK)) {
            /* Until the lock was ours, the service could free it and another sender could send
             * it. */
            is_freed =
                fstat(tli_number(&file->fd), &found) || (uint64_t)found.st_size != file->size;
            is_taken = !is_freed && !tli_ring_needs(ring, file->number) &&
                       tli_lock_file(&file->fd, F_RDLCK);
            if (!is_taken) tli_lock_file(&file->fd, F_UNLCK);
        }
        if (!is_taken && !is_freed) {
            link = &file->next;
            continue;
        }
        *link = file->next;
        file->next = NULL;
        if (is_taken) return file;
        tli_drop_files(file);
    }
    return NULL;
}

static inline void tli_give_back(tl_channel *channel, tli_message_file *file) {
    tli_lock_file(&file->fd, F_UNLCK);
    file->next = channel->files;
    channel->files = file;
    /* Each takes a descriptor, and many processes may have only 1,024. */
    for (uint64_t kept = TLI_MIN(channel->member.ring.depth + 8, 256); --kept && file->next;)
        file = file->next;
    tli_drop_files(file->next);
    file->next = NULL;
}

static inline tl_status tli_ask_for_file(tli_member *member, uint64_t size,
                                         tli_message_file **out) {
    tli_message_file *file = (tli_message_file *)calloc(1, sizeof *file);
    if (!file) return tli_no_memory();
    tli_exchange x;
    struct stat found;
    tli_begin(&x, member->store, tli_now(), 0);
    tli_pack_text(tli_request(&x, TLI_MESSAGE_FILE, 2), member->channel);
    tli_pack_count(&x.request, size);
    tl_status status = tli_ask(&x, 1);
    tli_move(&file->fd, &x.fds[0]);
    if (!status && !(file->number = tli_count(&x.reply))) tli_spoil(&x.reply);
    if (!status) status = tli_check_reply(&x);
    if (!status) status = tli_stat(&file->fd, &found);
    if (!status && (file->size = (uint64_t)found.st_size) < size) status = tli_overwritten();
    if (status) tli_drop_files(file);
    else *out = file;
    return tli_end(&x, status);
}

/* Free the file of a message that only lossy subscribers can want; else TL_STORE_FULL. */
static inline tl_status tli_drop_oldest(tli_member *member, double deadline) {
    const tli_ring *ring = &member->ring;
    tli_waiter waiter = tli_waiter_for(member, TLI_AT_FOR_ROOM, deadline);
    tl_status status;
    do status = tli_take_turn(member);
    while (tli_again(&waiter, &status));
    TLI_TRY(status);
    uint64_t head = tli_ring_head(ring), end = tli_ring_oldest_unread(ring);
    status = TL_STORE_FULL;
    for (uint64_t number = head - TLI_MIN(head, ring->depth); status && number < TLI_MIN(end, head);
         number++) {
        if (!tli_load(tli_ring_slot(ring, number) + TLI_SLOT_FILE)) continue;
        tli_store(tli_ring_slot(ring, number) + TLI_SLOT_NUMBER, 0);
        tli_store(tli_ring_slot(ring, number) + TLI_SLOT_FILE, 0);
        status = TL_OK;
    }
    tli_ring_unlock(ring);
    return status;
}

/* It waits for room first, as the message that makes room may free a file too. */
static inline tl_status tli_take_file(tl_channel *channel, uint64_t size, double deadline,
                                      tli_message_file **out) {
    TLI_TRY(tli_wait_for_room(channel, deadline));
    size +=
        -size % ((uint64_t)1 << (59 - __builtin_clzll(size))); /* so that like sizes share files */
    double give_up = tli_now() + channel->member.store->timeout;
    while (!(*out = tli_reuse(channel, size))) {
        tl_status status = tli_ask_for_file(&channel->member, size, out);
        if (*out) break;
        if (status == TL_STORE_FULL) TLI_TRY(tli_drop_oldest(&channel->member, deadline));
        else if (status != TL_SERVICE_UNAVAILABLE || tli_now() >= TLI_MIN(deadline, give_up))
            return status;
        else tli_pause(0.005); /* a subscriber may let go of a file meanwhile */
    }
    uint64_t now = (uint64_t)time(NULL);
    tl_status status = tli_write(&(*out)->fd, &now, sizeof now, 0);
    if (status) tli_drop_files(*out), *out = NULL;
    return status;
}

static inline tl_status tli_send_copy(tl_channel *channel, const tli_plan *plan, double deadline) {
    const tli_writer *manifest = &plan->manifest;
    if (plan->data_size + manifest->size <= TLI_INLINE_BYTES)
        return tli_send_slot(channel, plan, 0, deadline);
    uint64_t end = TLI_MESSAGE_FILE_START + plan->data_size;
    size_t beside = manifest->size > TLI_INLINE_BYTES ? manifest->size : 0;
    tli_message_file *file;
    TLI_TRY(tli_take_file(channel, end + beside, deadline, &file));
    tl_status status =
        file->mapping.address ? TL_OK : tli_map_unshared(&file->mapping, &file->fd, file->size);
    if (!status) {
        tli_copy_data(file->mapping.address + TLI_MESSAGE_FILE_START, plan);
        memcpy(file->mapping.address + end, manifest->bytes, beside);
        status = tli_send_slot(channel, plan, file->number, deadline);
    }
    tli_give_back(channel, file);
    return status;
}

static inline tl_status tl_send(tl_channel *channel, const tl_tensor *tensors, size_t count,
                                const char *metadata, double timeout) {
    TLI_NEED(channel && (tensors || !count));
    TLI_TRY(tli_check_timeout(timeout));
    tli_plan plan;
    tl_status status = tli_make_plan(&plan, tensors, count, true, metadata);
    if (!status) status = tli_send_copy(channel, &plan, tli_now() + timeout);
    free(plan.manifest.bytes);
    return status;
}

typedef struct tli_loan {
    tli_plan plan;
    char channel[33];
    uint64_t forks;         /* how many there had been when it began */
    tli_message_file *file; /* NULL if it is small, and will be copied */
} tli_loan;

/* Its mapping shares its file's lock, so nobody reuses the file while a view of the loan is
 * left. */
static inline void tli_free_loan(tli_loan *loan) {
    if (!loan) return;
    tli_drop_files(loan->file);
    free(loan->plan.manifest.bytes);
    free(loan);
}

static inline tl_status tli_open_loan(tl_channel *channel, tli_loan *loan, double deadline,
                                      tl_value **out) {
    uint64_t size = loan->plan.data_size;
    bool is_small = size <= TLI_INLINE_BYTES;
    tli_object *object;
    strcpy(loan->channel, channel->member.channel);
    tli_lock();
    loan->forks = tli_forks;
    tli_unlock();
    TLI_TRY(is_small
                ? tli_wait_for_room(channel, deadline)
                : tli_take_file(channel, TLI_MESSAGE_FILE_START + size, deadline, &loan->file));
    TLI_TRY(tli_planned_object(&loan->plan, is_small ? size : 0, &object));
    if (is_small) {
        memset(object->data, 0, size);
    } else {
        tl_status status =
            tli_map(&object->mapping, &loan->file->fd, loan->file->size, TLI_WRITABLE);
        if (status) return tli_let_go(object), status;
        object->data = object->mapping.address + TLI_MESSAGE_FILE_START;
    }
    return tli_root(object, out);
}

static inline tl_status tl_loan(tl_channel *channel, const tl_tensor *tensors, size_t count,
                                double timeout, tl_value **out) {
    TLI_CLEAR(out);
    TLI_NEED(channel && (tensors || !count));
    TLI_TRY(tli_check_timeout(timeout));
    tli_loan *loan = (tli_loan *)calloc(1, sizeof *loan);
    if (!loan) return tli_no_memory();
    tl_status status = tli_make_plan(&loan->plan, tensors, count, false, NULL);
    if (!status) status = tli_open_loan(channel, loan, tli_now() + timeout, out);
    if (status) tli_free_loan(loan);
    else ((tli_value *)*out)->loan = loan;
    return status;
}

/* Send a loan's own file. TLI_NOT_YET if a forked child could still change it. */
static inline tl_status tli_send_in_place(tl_channel *channel, tli_loan *loan, tli_object *object,
                                          double deadline) {
    tli_fd held = {0, NULL, NULL};
    TLI_TRY(tli_wait_for_room(channel, deadline));
    tl_status status = tli_open_held(&channel->member, loan->file->number, &held);
    tli_lock();
    if (status == TLI_LOCKED || loan->forks != tli_forks) status = TLI_NOT_YET;
    if (!status) status = tli_set_access(object, &held, channel->member.store->sealed);
    tli_unlock();
    tli_close(&held);
    TLI_TRY(status);
    if ((status = tli_send_slot(channel, &loan->plan, loan->file->number, deadline))) {
        TLI_TRY(tli_set_access(object, &loan->file->fd, TLI_WRITABLE));
        return status;
    }
    tli_give_back(channel, loan->file);
    loan->file = NULL;
    return TL_OK;
}

static inline tl_status tl_send_loan(tl_channel *channel, tl_value *loan, const char *metadata,
                                     double timeout) {
    TLI_NEED(channel && loan);
    TLI_TRY(tli_check_timeout(timeout));
    tli_value *value = (tli_value *)loan;
    tli_loan *own = value->loan;
    if (!own || strcmp(own->channel, channel->member.channel))
        return TLI_FAIL(TL_INVALID_INPUT, "only what tl_loan gave can be sent in place, once and "
                                          "to its own channel; use tl_send");
    TLI_TRY(tli_set_metadata(&own->plan, metadata));
    double deadline = tli_now() + timeout;
    tl_status status = TLI_NOT_YET;
    if (own->file && own->plan.manifest.size <= TLI_INLINE_BYTES)
        status = tli_send_in_place(channel, own, value->object, deadline);
    if (status == TLI_NOT_YET) {
        const int64_t size = (int64_t)own->plan.data_size;
        const tl_tensor bytes = {value->object->data, TL_UINT8, 1, &size, NULL, NULL};
        const tli_plan copy = {&bytes, 1, own->plan.data_size, own->plan.manifest, 0};
        status = tli_send_copy(channel, &copy, deadline);
    }
    TLI_TRY(status);
    __atomic_store_n(&value->object->is_writable, false, __ATOMIC_RELAXED);
    value->loan = NULL;
    tli_free_loan(own);
    return TL_OK;
}

static inline tl_status tl_wait_for_subscribers(tl_channel *channel, unsigned count,
                                                double timeout) {
    TLI_NEED(channel);
    TLI_TRY(tli_check_timeout(timeout));
    tli_member *member = &channel->member;
    for (double deadline = tli_now() + timeout, pause = 0.002;; pause = TLI_MIN(2 * pause, 0.05)) {
        unsigned found = 0;
        TLI_TRY(tli_check_sender(member));
        for (unsigned entry = 0; entry < tli_ring_used(&member->ring); entry++) {
            uint64_t kind = tli_field(member, entry, TLI_ENTRY_KIND);
            if (kind != TLI_LOSSLESS && kind != TLI_LOSSY && kind != TLI_WORKER) continue;
            tli_probe(member, entry);
            found += !tli_ring_has_ended(&member->ring, entry);
        }
        double left = deadline - tli_now();
        if (found >= count) return TL_OK;
        if (left <= 0)
            return TLI_FAIL(TL_BUSY,
                            "the channel has %u of %u subscribers; wait longer, or check that they "
                            "have started",
                            found, count);
        tli_pause(TLI_MIN(pause, left));
    }
}

static inline tl_status tl_finish(tl_channel *channel) {
    TLI_NEED(channel);
    tli_member *member = &channel->member;
    TLI_TRY(tli_check_member(member));
    tli_waiter waiter = tli_waiter_for(member, TLI_AT_FOR_ROOM, tli_now() + member->store->timeout);
    tl_status status;
    do status = tli_take_turn(member); /* so that no message comes after it */
    while (tli_again(&waiter, &status));
    TLI_TRY(status);
    tli_store(member->ring.bytes + TLI_AT_FINISHED, 1);
    tli_ring_unlock(&member->ring);
    tli_wake(member, TLI_AT_FOR_MESSAGE);
    tli_wake(member, TLI_AT_FOR_ROOM);
    return TL_OK;
}

/* =================================================================================================
 * Receiving and claiming
 * ============================================================================================== */

struct tl_subscription {
    tli_member member;
    tl_delivery delivery;
    uint64_t missed;
};

static inline tl_status tli_subscribe(tl_channel *channel, tl_delivery delivery, const char *name,
                                      unsigned max_attempts, tl_subscription **out) {
    tl_subscription *subscription = (tl_subscription *)calloc(1, sizeof *subscription);
    if (!subscription) return tli_no_memory();
    tli_member *member = &subscription->member;
    subscription->delivery = delivery;
    member->store = tli_hold_store(channel->member.store);
    strcpy(member->channel, channel->member.channel);
    bool is_lossy = delivery != TL_LOSSLESS;
    tl_status status = tli_join(member,
                                name       ? "worker"
                                : is_lossy ? "lossy"
                                           : "lossless",
                                name, max_attempts);
    if (status == TL_ACCESS_DENIED)
        status = is_lossy
                     ? tli_join(member, NULL, NULL, 0)
                     : TLI_FAIL(status, "a subscriber that can hold senders back must be in the "
                                        "service's --write-group; subscribe with TL_LOSSY");
    if (!status && is_lossy && member->is_writer) {
        const tli_ring *ring = &member->ring;
        tli_ring_report(ring, member->next, 0);
        tli_store(tli_ring_entry(ring, ring->member) + TLI_ENTRY_REPORTER, ring->member);
    }
    if (status) tl_subscription_close(subscription);
    else *out = subscription;
    return status;
}

static inline tl_status tl_subscribe(tl_channel *channel, tl_delivery delivery,
                                     tl_subscription **out) {
    TLI_CLEAR(out);
    TLI_NEED(channel);
    if ((unsigned)delivery <= TL_NEWEST) return tli_subscribe(channel, delivery, NULL, 0, out);
    return TLI_FAIL(TL_INVALID_INPUT, "%d is not a delivery; use one such as TL_LOSSLESS",
                    (int)delivery);
}

static inline tl_status tl_subscribe_named(tl_channel *channel, const char *name,
                                           unsigned max_attempts, tl_subscription **out) {
    TLI_CLEAR(out);
    TLI_NEED(channel && name);
    TLI_TRY(tli_check_name(name));
    return tli_subscribe(channel, TL_LOSSLESS, name, max_attempts, out);
}

static inline void tl_subscription_close(tl_subscription *subscription) {
    if (subscription) tli_leave(&subscription->member);
    free(subscription);
}

/* Copy or map a message. Nothing is decoded, as the slot may be changing. Let go either way. */
static inline tl_status tli_fetch(const tli_member *member, const tli_slot *slot,
                                  tli_object **out) {
    if (slot->manifest_size > TLI_HEADER_BYTES) return tli_damaged("its manifest is too large");
    TLI_TRY(tli_new_object(slot->manifest_size, slot->data ? slot->data_size : 0, out));
    tli_object *object = *out;
    object->data_size = slot->data_size;
    if (slot->data) {
        memcpy(object->data, slot->data, slot->data_size);
    } else {
        uint64_t end =
            TLI_MESSAGE_FILE_START + slot->data_size + (slot->manifest ? 0 : slot->manifest_size);
        tli_fd held = {0, NULL, NULL};
        struct stat found;
        tl_status status = tli_open_held(member, slot->file, &held);
        if (!status) status = tli_stat(&held, &found);
        if (!status && (uint64_t)found.st_size < end)
            status = tli_damaged("it is larger than its file");
        if (!status)
            status = tli_map(&object->mapping, &held, (size_t)found.st_size, member->store->sealed);
        tli_close(&held);
        TLI_TRY(status);
        object->data = object->mapping.address + TLI_MESSAGE_FILE_START;
    }
    memcpy(object->packed, slot->manifest ? slot->manifest : object->data + slot->data_size,
           slot->manifest_size);
    return TL_OK;
}

/* A slot's message. If the slot lacks it at any time during the read, that is damage, unless the
 * subscriber is lossy, for which it is TLI_NOT_YET. */
static inline tl_status tli_read_message(const tl_subscription *subscription, const uint8_t *at,
                                         uint64_t number, tl_value **out) {
    tli_slot slot;
    tli_object *object = NULL;
    int found = tli_slot_read(at, number, &slot);
    tl_status status = found > 0 ? tli_fetch(&subscription->member, &slot, &object) : TL_OK;
    if (!found || !tli_slot_is_unchanged(&slot))
        status = subscription->delivery == TL_LOSSLESS ? tli_damaged("its slot was overwritten")
                                                       : TLI_NOT_YET;
    else if (found < 0) status = tli_damaged("it is larger than its slot");
    /* Once the channel or the subscription is gone, nothing keeps senders from its messages. */
    tl_status gone = tli_check_member(&subscription->member);
    if (!gone && !status) return tli_root(object, out);
    tli_let_go(object);
    return gone ? gone : status;
}

static inline bool tli_is_skipped(tl_status status) {
    return status == TL_DAMAGED || status == TL_UNSUPPORTED_TYPE;
}

/* The first message from `number` on that is among the last `kept`, whatever the ring says. */
static inline uint64_t tli_catch_up(uint64_t number, uint64_t head, uint64_t kept) {
    return number > head ? head : head - number > kept ? head - kept : number;
}

static inline tl_status tli_try_receive(tl_subscription *subscription, tl_value **out) {
    tli_member *member = &subscription->member;
    const tli_ring *ring = &member->ring;
    for (;;) {
        TLI_TRY(tli_check_member(member));
        uint64_t is_finished = tli_load(ring->bytes + TLI_AT_FINISHED), head = tli_ring_head(ring);
        if (subscription->delivery != TL_LOSSLESS) {
            uint64_t first = tli_catch_up(member->next, head,
                                          subscription->delivery == TL_NEWEST ? 1 : ring->depth);
            subscription->missed += first - TLI_MIN(first, member->next);
            member->next = first;
        }
        if (member->next == head) return is_finished ? TL_END_OF_STREAM : TLI_NOT_YET;
        tl_status status =
            tli_read_message(subscription, tli_ring_slot(ring, member->next), member->next, out);
        if (status && status != TLI_NOT_YET && !tli_is_skipped(status)) return status;
        member->next++;
        if (subscription->delivery == TL_LOSSLESS) {
            member->next = tli_catch_up(member->next, head, ring->depth);
            tli_store(tli_ring_entry(ring, ring->member) + TLI_ENTRY_CURSOR, member->next);
            tli_wake(member, TLI_AT_FOR_ROOM);
        }
        subscription->missed += status == TLI_NOT_YET;
        if (subscription->delivery != TL_LOSSLESS && member->is_writer)
            tli_ring_report(ring, member->next, subscription->missed);
        if (status != TLI_NOT_YET) return status;
    }
}

static inline uint8_t *tli_owner(const tli_member *member, int place) {
    return tli_ring_block(&member->ring, member->named) + TLI_BLOCK_OWNERS + 8 * place;
}

static inline uint8_t *tli_claimed(const tli_member *member, int place) {
    return member->claims.address + place * TLI_SLOT_BYTES;
}

static inline void tli_count_drop(const tli_member *member) {
    uint8_t *dropped = tli_ring_block(&member->ring, member->named) + TLI_BLOCK_DROPPED;
    tli_store(dropped, tli_load(dropped) + 1);
}

/* The place of the oldest claim that is to go out again, or -1. `others` says if any is
 * another's. */
static inline int tli_find_repeat(const tli_member *member, bool *others) {
    int oldest = -1;
    for (int place = 0; place < TLI_CLAIMS; place++) {
        uint64_t owner = tli_load(tli_owner(member, place));
        if (!owner || owner == member->ring.member) continue;
        *others = true;
        bool has_ended = owner == TLI_RETURNED || owner == member->ring.ended[owner & 0xFF] ||
                         tli_field(member, owner, TLI_ENTRY_ID) != owner ||
                         tli_field(member, owner, TLI_ENTRY_KIND) != TLI_WORKER;
        if (has_ended && (oldest < 0 || tli_load(tli_claimed(member, place)) <
                                            tli_load(tli_claimed(member, oldest))))
            oldest = place;
    }
    return oldest;
}

/* With the workers' lock: take over a claim, or drop it if its attempts are used up. */
static inline tl_status tli_take_repeat(tl_subscription *subscription, int place, bool claims,
                                        tl_value **out) {
    tli_member *member = &subscription->member;
    uint8_t *slot = tli_claimed(member, place);
    uint64_t attempts = tli_load(slot + TLI_SLOT_ATTEMPTS);
    bool is_spent =
        attempts >= tli_load(tli_ring_block(&member->ring, member->named) + TLI_BLOCK_ATTEMPTS);
    tl_status status =
        is_spent ? TLI_NOT_YET
                 : tli_read_message(subscription, slot, tli_load(slot + TLI_SLOT_NUMBER) - 1, out);
    if (status && !is_spent && !tli_is_skipped(status)) return status;
    if (status) tli_count_drop(member);
    tli_store(slot + TLI_SLOT_ATTEMPTS, attempts + 1);
    tli_store(tli_owner(member, place), claims && !status ? member->ring.member : 0);
    return status;
}

/* With the workers' lock: take the subscription's next message. */
static inline tl_status tli_take_fresh(tl_subscription *subscription, bool claims, tl_value **out) {
    tli_member *member = &subscription->member;
    const tli_ring *ring = &member->ring;
    uint8_t *cursor = tli_ring_entry(ring, member->named) + TLI_ENTRY_CURSOR;
    uint64_t number = tli_load(cursor), head = tli_ring_head(ring);
    const uint8_t *slot = tli_ring_slot(ring, number);
    int place = 0;
    while (claims && place < TLI_CLAIMS && tli_load(tli_owner(member, place))) place++;
    if (number == head || place == TLI_CLAIMS) return TLI_NOT_YET;
    tl_status status = tli_read_message(subscription, slot, number, out);
    if (status && !tli_is_skipped(status)) return status;
    if (status) tli_count_drop(member);
    if (claims && !status) { /* in this order, a worker that dies leaves the message somewhere */
        memcpy(tli_claimed(member, place), slot, TLI_SLOT_BYTES);
        tli_store(tli_claimed(member, place) + TLI_SLOT_ATTEMPTS, 1);
        tli_store(tli_ring_block(ring, member->named) + TLI_BLOCK_PINS + 8 * place,
                  tli_load(slot + TLI_SLOT_FILE));
        tli_store(tli_owner(member, place), ring->member);
    }
    tli_store(cursor, tli_catch_up(number + 1, head, ring->depth));
    return status;
}

static inline tl_status tli_try_work(tl_subscription *subscription, bool claims, bool is_last,
                                     tl_value **out) {
    tli_member *member = &subscription->member;
    const tli_ring *ring = &member->ring;
    for (;;) {
        TLI_TRY(tli_check_member(member));
        bool is_finished = tli_load(ring->bytes + TLI_AT_FINISHED), others = false;
        bool is_drained = tli_field(member, member->named, TLI_ENTRY_CURSOR) == tli_ring_head(ring);
        int place =
            tli_find_repeat(member, &others); /* after the cursor, which moves after a claim */
        if (others && place < 0) {
            tli_probe_all(member, TLI_WORKER, is_last);
            place = tli_find_repeat(member, &others);
        }
        if (is_drained && place < 0) return is_finished && !others ? TL_END_OF_STREAM : TLI_NOT_YET;
        TLI_TRY(tli_take_turn(member));
        if (place >= 0)
            place = tli_find_repeat(member, &others); /* another worker may have it by now */
        tl_status status = place >= 0 ? tli_take_repeat(subscription, place, claims, out)
                                      : tli_take_fresh(subscription, claims, out);
        tli_ring_unlock(ring);
        if (status != TLI_NOT_YET) tli_wake(member, TLI_AT_FOR_ROOM);
        if (status != TLI_NOT_YET || place < 0) return status;
    }
}

static inline tl_status tli_take(tl_subscription *subscription, bool claims, double timeout,
                                 tl_value **out) {
    TLI_TRY(tli_check_timeout(timeout));
    tli_waiter waiter =
        tli_waiter_for(&subscription->member, TLI_AT_FOR_MESSAGE, tli_now() + timeout);
    tl_status status;
    do
        status = subscription->member.named
                     ? tli_try_work(subscription, claims, waiter.is_last, out)
                     : tli_try_receive(subscription, out);
    while (tli_again(&waiter, &status));
    if (status == TLI_NOT_YET)
        return TLI_FAIL(TL_QUEUE_EMPTY,
                        "no message came in time; wait longer, or check that a sender is running");
    if (status == TL_END_OF_STREAM)
        return TLI_FAIL(status,
                        "the channel was finished, and all of its messages have been received");
    return tli_is_skipped(status) ? TLI_FAIL(status, "a message is skipped: %s", tl_error())
                                  : status;
}

static inline tl_status tl_receive(tl_subscription *subscription, double timeout, tl_value **out) {
    TLI_CLEAR(out);
    TLI_NEED(subscription);
    return tli_take(subscription, false, timeout, out);
}

static inline tl_status tli_check_worker(const tl_subscription *subscription) {
    if (subscription->member.named) return tli_check_member(&subscription->member);
    return TLI_FAIL(TL_INVALID_INPUT,
                    "only a named subscription has claims; use tl_subscribe_named");
}

static inline tl_status tl_claim(tl_subscription *subscription, double timeout, tl_value **out) {
    TLI_CLEAR(out);
    TLI_NEED(subscription);
    TLI_TRY(tli_check_worker(subscription));
    return tli_take(subscription, true, timeout, out);
}

static inline tl_status tl_settle(tl_subscription *subscription, bool is_done) {
    TLI_NEED(subscription);
    TLI_TRY(tli_check_worker(subscription));
    tli_member *member = &subscription->member;
    bool was_full = true;
    for (int place = 0; place < TLI_CLAIMS; place++) {
        uint64_t owner = tli_load(tli_owner(member, place));
        if (!owner) was_full = false;
        if (owner == member->ring.member)
            tli_store(tli_owner(member, place), is_done ? 0 : TLI_RETURNED);
    }
    if (was_full || !is_done || tli_load(member->ring.bytes + TLI_AT_FINISHED))
        tli_wake(member, TLI_AT_FOR_MESSAGE);
    return TL_OK;
}

static inline uint64_t tl_missed(const tl_subscription *subscription) {
    if (!subscription) return 0;
    const tli_member *member = &subscription->member;
    return member->named
               ? tli_load(tli_ring_block(&member->ring, member->named) + TLI_BLOCK_DROPPED)
               : subscription->missed;
}

/* Last, as a value may be a draft or a loan. */
static inline void tl_release(tl_value *value) {
    tli_value *own = (tli_value *)value;
    if (!own) return;
    tli_let_go(own->object);
    tli_free_draft(own->draft, TL_INVALID_INPUT); /* any failure hangs up */
    tli_free_loan(own->loan);
    free(own);
}

#ifdef __cplusplus
}
#endif
#endif /* TLI_RING_ONLY */
#endif

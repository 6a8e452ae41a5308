/* ---- A channel's ring ---------------------------------------------------------------------------
 *
 * The steps on the shared file, as docs/internals/channels.md gives them. Nothing here waits or
 * makes a system call. Other processes write to the file, so each value is loaded once, and is
 * checked before it is used as a size or a position. The atomics are the compiler's built-in ones,
 * which have C11's memory model and also exist in C++17.
 */
#ifndef TENSORLIB_RING_H
#define TENSORLIB_RING_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Positions, in bytes. */
enum {
    TL__RING_FORMAT = 1,
    TL__MEMBERS = 256, TL__BLOCKS = 32, TL__CLAIMS = 128,
    /* in the file */
    TL__AT_FORMAT = 8, TL__AT_DEPTH = 16, TL__AT_USED = 24, TL__AT_FINISHED = 32,
    TL__AT_DELETED = 40, TL__AT_HEAD = 64, TL__AT_NAME = 128, TL__AT_FOR_MESSAGE = 512,
    TL__AT_FOR_ROOM = 768, TL__AT_LOCKS = 1024, TL__AT_ENTRIES = 1280, TL__AT_BLOCKS = 17664,
    TL__AT_SLOTS = 93440,
    /* in an entry */
    TL__ENTRY_ID = 0, TL__ENTRY_KIND = 8, TL__ENTRY_CURSOR = 16, TL__ENTRY_PID = 24,
    TL__ENTRY_BLOCK = 32, TL__ENTRY_BYTES = 64,
    /* in a block */
    TL__BLOCK_ATTEMPTS = 256, TL__BLOCK_DROPPED = 264, TL__BLOCK_OWNERS = 320,
    TL__BLOCK_PINS = 1344, TL__BLOCK_BYTES = 2368,
    /* in a slot */
    TL__SLOT_NUMBER = 0, TL__SLOT_FILE = 8, TL__SLOT_DATA = 16, TL__SLOT_MANIFEST = 24,
    TL__SLOT_ATTEMPTS = 32, TL__SLOT_BODY = 64, TL__SLOT_BYTES = 16896,
    TL__INLINE_BYTES = TL__SLOT_BYTES - TL__SLOT_BODY,
    TL__MESSAGE_FILE_START = 64
};
enum { TL__FREE, TL__SENDER, TL__LOSSLESS, TL__LOSSY, TL__NAMED, TL__WORKER, TL__LEFT };
enum { TL__ASLEEP = 1, TL__ALWAYS = 2 };
enum { TL__SENDERS_LOCK = 1, TL__FIRST_BLOCK_LOCK = 2 };

typedef struct {
    unsigned char *bytes; /* the mapping, which the caller owns */
    uint64_t depth;
    uint64_t member; /* this member's id */
    /* For each entry, the id of a member that the caller has found to have ended, or 0. */
    uint64_t ended[TL__MEMBERS];
} tl__ring;

/* What a slot says of its message. The sizes fit the slot, but a file's size is yet to be seen. */
typedef struct {
    const unsigned char *slot;
    uint64_t number, file, data_size, manifest_size;
    const unsigned char *data;     /* NULL if it is in the file */
    const unsigned char *manifest; /* NULL if it follows the data in the file */
} tl__slot;

static inline uint64_t tl__load(const unsigned char *at) {
    return __atomic_load_n((const uint64_t *)(const void *)at, __ATOMIC_ACQUIRE);
}

static inline void tl__store(unsigned char *at, uint64_t value) {
    __atomic_store_n((uint64_t *)(void *)at, value, __ATOMIC_RELEASE);
}

static inline void tl__fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

/* For the body of a loop that watches the ring. */
static inline void tl__relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ __volatile__("yield");
#endif
}

/* Returns 0, or 1 if the ring has a later format, or -1 if it is no ring. */
static inline int tl__ring_open(tl__ring *ring, void *mapping, size_t size, uint64_t member) {
    memset(ring, 0, sizeof *ring);
    ring->bytes = (unsigned char *)mapping;
    ring->member = member;
    if (size < TL__AT_SLOTS + TL__SLOT_BYTES) return -1;
    if (tl__load(ring->bytes) != UINT64_C(0x0A0D474E524C5489)) return -1;
    if (tl__load(ring->bytes + TL__AT_FORMAT) > TL__RING_FORMAT) return 1;
    ring->depth = tl__load(ring->bytes + TL__AT_DEPTH);
    return ring->depth && ring->depth <= (size - TL__AT_SLOTS) / TL__SLOT_BYTES ? 0 : -1;
}

static inline uint64_t tl__ring_head(const tl__ring *ring) {
    return tl__load(ring->bytes + TL__AT_HEAD);
}

static inline unsigned tl__ring_used(const tl__ring *ring) {
    uint64_t used = tl__load(ring->bytes + TL__AT_USED);
    return used < TL__MEMBERS ? (unsigned)used : (unsigned)TL__MEMBERS;
}

/* By a member's id, or by the entry's number, which is the id's lowest byte. */
static inline unsigned char *tl__ring_entry(const tl__ring *ring, uint64_t member) {
    return ring->bytes + TL__AT_ENTRIES + (member & 0xFF) * TL__ENTRY_BYTES;
}

static inline unsigned tl__ring_block_number(const tl__ring *ring, uint64_t named) {
    return (unsigned)(tl__load(tl__ring_entry(ring, named) + TL__ENTRY_BLOCK) % TL__BLOCKS);
}

static inline unsigned char *tl__ring_block(const tl__ring *ring, uint64_t named) {
    return ring->bytes + TL__AT_BLOCKS + tl__ring_block_number(ring, named) * TL__BLOCK_BYTES;
}

static inline unsigned char *tl__ring_slot(const tl__ring *ring, uint64_t number) {
    return ring->bytes + TL__AT_SLOTS + number % ring->depth * TL__SLOT_BYTES;
}

static inline int tl__ring_has_ended(const tl__ring *ring, unsigned entry) {
    return ring->ended[entry] && ring->ended[entry] == tl__load(tl__ring_entry(ring, entry));
}

/* Set this member's byte in one of the three tables of flags. */
static inline void tl__ring_flag(const tl__ring *ring, int table, unsigned char value) {
    __atomic_store_n(ring->bytes + table + (ring->member & 0xFF), value, __ATOMIC_RELEASE);
}

/* The entry of another member that has a lock or is trying for it, or -1. */
static inline int tl__ring_rival(const tl__ring *ring, unsigned char lock) {
    for (unsigned entry = 0, used = tl__ring_used(ring); entry < used; entry++) {
        if (__atomic_load_n(ring->bytes + TL__AT_LOCKS + entry, __ATOMIC_ACQUIRE) == lock &&
            entry != (ring->member & 0xFF) && !tl__ring_has_ended(ring, entry))
            return (int)entry;
    }
    return -1;
}

/* Returns -1 with the lock taken, or else a rival's entry. If that stays, ask whether its member
 * has ended. The threads of one member must exclude each other first. */
static inline int tl__ring_try_lock(const tl__ring *ring, unsigned char lock) {
    int rival = tl__ring_rival(ring, lock);
    if (rival >= 0) return rival;
    tl__ring_flag(ring, TL__AT_LOCKS, lock);
    tl__fence(); /* so of two that try at once, at least one sees the other */
    rival = tl__ring_rival(ring, lock);
    if (rival >= 0) tl__ring_flag(ring, TL__AT_LOCKS, 0);
    return rival;
}

static inline void tl__ring_unlock(const tl__ring *ring) { tl__ring_flag(ring, TL__AT_LOCKS, 0); }

/* The first message that a subscription still waits for. There is room below this plus the depth.
 * The head is read first, as a subscription that begins after that starts no earlier. */
static inline uint64_t tl__ring_oldest_unread(const tl__ring *ring) {
    uint64_t oldest = tl__ring_head(ring);
    for (unsigned entry = 0, used = tl__ring_used(ring); entry < used; entry++) {
        const unsigned char *at = tl__ring_entry(ring, entry);
        uint64_t cursor = tl__load(at + TL__ENTRY_CURSOR), kind = tl__load(at + TL__ENTRY_KIND);
        if (cursor < oldest && (kind == TL__LOSSLESS || kind == TL__NAMED) &&
            !tl__ring_has_ended(ring, entry))
            oldest = cursor;
    }
    return oldest;
}

/* Whether an unread slot or a claim names a message file. Slots are read before claims, since a
 * message moves from one to the other. */
static inline int tl__ring_needs(const tl__ring *ring, uint64_t file) {
    uint64_t head = tl__ring_head(ring), unread = head - tl__ring_oldest_unread(ring);
    if (unread >> 63) unread = 0; /* the head has moved on, and all before it has been read */
    for (unsigned entry = 0, used = tl__ring_used(ring); entry < used; entry++) {
        /* Nothing tells how far a lossy subscriber has read. */
        if (tl__load(tl__ring_entry(ring, entry) + TL__ENTRY_KIND) == TL__LOSSY) unread = head;
    }
    for (uint64_t back = 1; back <= unread && back <= ring->depth; back++) {
        if (tl__load(tl__ring_slot(ring, head - back) + TL__SLOT_FILE) == file) return 1;
    }
    for (unsigned entry = 0, used = tl__ring_used(ring); entry < used; entry++) {
        if (tl__load(tl__ring_entry(ring, entry) + TL__ENTRY_KIND) != TL__NAMED) continue;
        const unsigned char *block = tl__ring_block(ring, entry);
        for (int place = 0; place < TL__CLAIMS; place++) {
            if (tl__load(block + TL__BLOCK_OWNERS + 8 * place) &&
                tl__load(block + TL__BLOCK_PINS + 8 * place) == file)
                return 1;
        }
    }
    return 0;
}

/* With the senders' lock and room: give the body of the head's slot, for the data and manifest. */
static inline unsigned char *tl__ring_begin(const tl__ring *ring, uint64_t head) {
    unsigned char *slot = tl__ring_slot(ring, head);
    tl__store(slot + TL__SLOT_NUMBER, 0); /* first, for a lossy subscriber that is reading it */
    __atomic_thread_fence(__ATOMIC_RELEASE);
    return slot + TL__SLOT_BODY;
}

/* Send what was begun. Then unlock, and ring those that tl__ring_sleeper gives. */
static inline void tl__ring_commit(const tl__ring *ring, uint64_t head, uint64_t file,
                                   uint64_t data_size, uint64_t manifest_size) {
    unsigned char *slot = tl__ring_slot(ring, head);
    tl__store(slot + TL__SLOT_FILE, file);
    tl__store(slot + TL__SLOT_DATA, data_size);
    tl__store(slot + TL__SLOT_MANIFEST, manifest_size);
    tl__store(slot + TL__SLOT_NUMBER, head + 1);
    tl__store(ring->bytes + TL__AT_HEAD, head + 1);
}

/* The id of the next member to ring, or 0. `*entry` starts at 0; `table` says what has come. */
static inline uint64_t tl__ring_sleeper(const tl__ring *ring, int table, unsigned *entry) {
    if (!*entry) tl__fence(); /* between the change and the look for those who wait for it */
    for (unsigned used = tl__ring_used(ring); *entry < used;) {
        unsigned char *flag = ring->bytes + table + *entry;
        unsigned char value = __atomic_load_n(flag, __ATOMIC_ACQUIRE);
        const unsigned char *at = tl__ring_entry(ring, (*entry)++);
        if (value == TL__ASLEEP) __atomic_store_n(flag, 0, __ATOMIC_SEQ_CST);
        uint64_t member = value ? tl__load(at + TL__ENTRY_ID) : 0;
        if (member) return member;
    }
    return 0;
}

/* Whether a slot still has its message. Ask after copying from it, or after locking its file. */
static inline int tl__slot_is_unchanged(const tl__slot *found) {
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return tl__load(found->slot + TL__SLOT_NUMBER) == found->number + 1;
}

/* Look at a slot of the ring or of a claims file. Returns 1, or 0 if it does not have that message,
 * or -1 if its sizes are nonsense. */
static inline int tl__slot_read(const unsigned char *slot, uint64_t number, tl__slot *found) {
    found->slot = slot;
    found->number = number;
    if (tl__load(slot + TL__SLOT_NUMBER) != number + 1) return 0;
    found->file = tl__load(slot + TL__SLOT_FILE);
    found->data_size = tl__load(slot + TL__SLOT_DATA);
    found->manifest_size = tl__load(slot + TL__SLOT_MANIFEST);
    if (!tl__slot_is_unchanged(found)) return 0;
    if (found->data_size >> 62 || found->manifest_size >> 32) return -1;
    uint64_t before = found->file ? 0 : found->data_size;
    int fits = before + found->manifest_size <= TL__INLINE_BYTES;
    found->data = found->file ? NULL : slot + TL__SLOT_BODY;
    found->manifest = fits ? slot + TL__SLOT_BODY + before : NULL;
    return fits || found->file ? 1 : -1;
}

#endif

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
    TLI_RING_FORMAT = 1,
    TLI_MEMBERS = 256, TLI_BLOCKS = 32, TLI_CLAIMS = 128,
    /* in the file */
    TLI_AT_FORMAT = 8, TLI_AT_DEPTH = 16, TLI_AT_USED = 24, TLI_AT_FINISHED = 32,
    TLI_AT_DELETED = 40, TLI_AT_HEAD = 64, TLI_AT_NAME = 128, TLI_AT_FOR_MESSAGE = 512,
    TLI_AT_FOR_ROOM = 768, TLI_AT_LOCKS = 1024, TLI_AT_ENTRIES = 1280, TLI_AT_BLOCKS = 17664,
    TLI_AT_SLOTS = 93440,
    /* in an entry */
    TLI_ENTRY_ID = 0, TLI_ENTRY_KIND = 8, TLI_ENTRY_CURSOR = 16, TLI_ENTRY_PID = 24,
    TLI_ENTRY_BLOCK = 32, TLI_ENTRY_BYTES = 64,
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
        /* Nothing tells how far a lossy subscriber has read. */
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

#endif

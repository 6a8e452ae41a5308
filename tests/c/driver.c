/* Makes the calls of tensorlib.h that support/c.py asks for, so that Python can judge them.
 *
 * A request is a count, and then so many words, each a size and its bytes. A size of -1 is NULL.
 * A reply is one line: the status, and then a Python literal, in which text is hexadecimal.
 * Tensors are read only through DLPack's own type, as a consumer of it would.
 */
#define _GNU_SOURCE
#include "tensorlib.h"

#include <arrow/c/dlpack_abi.h>
#include <grp.h>
#include <inttypes.h>
#include <sys/wait.h>

static char **words;
static int64_t *sizes, count;
static tl_store *store;

#define IS(command) !strcmp(words[0], command)
#define NUMBER(i) strtoll(words[i], NULL, 10)
#define SECONDS(i) strtod(words[i], NULL)
#define THING(i) ((void *)(intptr_t)NUMBER(i))
#define TRY(call) do { tl_status failed = (call); if (failed) return failed; } while (0)
#define CHECK(truth)                                                                               \
    do {                                                                                           \
        if (!(truth)) fprintf(stderr, "not so: " #truth "\n"), abort();                            \
    } while (0)

static void hex(FILE *out, const void *bytes, size_t size) {
    for (const uint8_t *p = bytes; size--; p++) {
        putc_unlocked("0123456789abcdef"[*p >> 4], out);
        putc_unlocked("0123456789abcdef"[*p & 15], out);
    }
}

static void text(FILE *out, const char *bytes, size_t size) {
    fputc('"', out), hex(out, bytes, size), fputs("\",", out);
}

static void integers(FILE *out, const int64_t *numbers, int ndim) {
    fputc('(', out);
    for (int i = 0; i < ndim; i++) fprintf(out, "%" PRId64 ",", numbers[i]);
    fputs("),", out);
}

/* In row-major order, print the elements or else overwrite them. */
static void visit(const DLTensor *t, char *at, int axis, FILE *out, const char **from) {
    int size = t->dtype.bits / 8;
    if (axis == t->ndim && out) hex(out, at, size);
    if (axis == t->ndim && !out) memcpy(at, *from, size), *from += size;
    for (int64_t i = 0; axis < t->ndim && i < t->shape[axis]; i++)
        visit(t, at + i * t->strides[axis] * size, axis + 1, out, from);
}

static void show_managed(FILE *out, const DLManagedTensorVersioned *managed) {
    const DLTensor *t = &managed->dl_tensor;
    double elements = 1;
    for (int i = 0; i < t->ndim; i++) elements *= (double)t->shape[i];
    CHECK(managed->version.major == DLPACK_MAJOR_VERSION && t->device.device_type == kDLCPU);
    CHECK(t->dtype.lanes == 1 && (t->data || !(elements > 0)));
    fprintf(out, "(%d,%d,", t->dtype.code, t->dtype.bits);
    integers(out, t->shape, t->ndim), integers(out, t->strides, t->ndim);
    fprintf(out, "%d,%p,\"", !(managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY),
            t->data ? t->data : (void *)1);
    if (t->data && elements < 1e7) visit(t, (char *)t->data + t->byte_offset, 0, out, NULL);
    fputs("\"),", out);
}

static void show(FILE *out, const tl_value *value) {
    DLManagedTensorVersioned *managed;
    fprintf(out, "(%d,", value->kind);
    if (value->kind == TL_TENSOR) {
        CHECK(!tl_to_dlpack(value, &managed));
        fprintf(out, "'%s',", tl_dtype_name(value->tensor.dtype));
        show_managed(out, managed);
        managed->deleter(managed);
    }
    for (size_t i = 0; value->kind == TL_BUNDLE && i < value->count; i++) {
        tl_value *member;
        tl_status status = tl_member_at(value, i, &member);
        text(out, value->keys[i], strlen(value->keys[i]));
        if (status) fprintf(out, "%d,", status);
        else show(out, member);
        tl_release(member);
    }
    if (value->kind == TL_INTEGER || value->kind == TL_BOOLEAN)
        fprintf(out, "%" PRId64, value->integer);
    if (value->kind == TL_REAL) fprintf(out, "'%a'", value->real);
    if (value->kind == TL_TEXT) text(out, value->text, value->count);
    fputs("),", out);
}

/* The last words, seven for each tensor: key, dtype, ndim, shape, strides, bytes and offset. */
static tl_tensor *tensors;
static size_t read_tensors(int first) {
    size_t found = (size_t)(count - first) / 7;
    tensors = realloc(tensors, (found + 1) * sizeof *tensors);
    for (size_t i = 0, at = first; i < found; i++, at += 7)
        tensors[i] = (tl_tensor){
            words[at + 5] ? words[at + 5] + NUMBER(at + 6) : NULL, (tl_dtype)NUMBER(at + 1),
            (int)NUMBER(at + 2), (void *)words[at + 3], (void *)words[at + 4], words[at],
        };
    return found;
}

static tl_options options(void) {
    return (tl_options){words[2], NUMBER(3), NUMBER(4), SECONDS(5), NUMBER(6)};
}

/* Message n has n in every element, and every other one needs a file. */
static tl_status send_numbers(tl_channel *channel, int64_t first, int64_t end) {
    for (int64_t n = first; n < end; n++) {
        int64_t length = n % 2 ? 5000 : 100, own[5000];
        tl_tensor like = {own, TL_INT64, 1, &length, NULL, NULL};
        tl_value *loan = NULL;
        if (n % 4 < 2) TRY(tl_loan(channel, &like, 1, 30, &loan));
        for (int64_t i = 0, *data = loan ? loan->tensor.data : own; i < length; i++) data[i] = n;
        tl_status status =
            loan ? tl_send_loan(channel, loan, NULL, 30) : tl_send(channel, &like, 1, NULL, 30);
        tl_release(loan);
        TRY(status);
    }
    return TL_OK;
}

/* Check such messages until the stream ends, and append their numbers to a file. */
static tl_status take_numbers(tl_subscription *subscription, bool claims, const char *path) {
    tl_value *message;
    tl_status status;
    int log = open(path, O_WRONLY | O_APPEND | O_CREAT, 0600);
    while (!(status = (claims ? tl_claim : tl_receive)(subscription, 30, &message))) {
        const int64_t *data = message->tensor.data;
        for (int64_t i = 0; i < message->tensor.shape[0]; i++) CHECK(data[i] == data[0]);
        CHECK(write(log, data, 8) == 8);
        tl_release(message);
        if (claims) CHECK(!tl_settle(subscription, true));
    }
    close(log);
    return status == TL_END_OF_STREAM ? TL_OK : status;
}

/* Replace one name again and again. Whatever is got must be whole, and the error this thread's. */
static void *churn(void *seed) {
    int64_t data[20000];
    for (int round = 0; round < 40; round++) {
        int64_t length = round % 2 ? 20000 : 10;
        for (int64_t i = 0; i < length; i++) data[i] = (intptr_t)seed * 100 + round;
        char missing[32];
        sprintf(missing, "missing-%d-", (int)(intptr_t)seed);
        tl_value *value;
        CHECK(tl_get(store, missing, 0, &value) == TL_NOT_FOUND);
        CHECK(!tl_put(store, "churn", &(tl_tensor){data, TL_INT64, 1, &length, NULL, NULL}, 1, NULL,
                      NULL));
        CHECK(!tl_get(store, "churn", 0, &value) && strstr(tl_error(), missing));
        const int64_t *got = value->tensor.data;
        for (int64_t i = 0; i < value->tensor.shape[0]; i++) CHECK(got[i] == got[0]);
        tl_release(value);
    }
    return NULL;
}

static tl_status call(FILE *out) {
    void *made = &made;
    tl_status status = TL_OK;
    uint64_t version;
    size_t n;
    if (IS("open")) {
        tl_close(store);
        return tl_open(words[1], &(tl_settings){SECONDS(2), NUMBER(3)}, &store);
    } else if (IS("close")) tl_close(store), store = NULL;
    else if (IS("release")) tl_release(THING(1));
    else if (IS("channel_close")) tl_channel_close(THING(1));
    else if (IS("subscription_close")) tl_subscription_close(THING(1));
    else if (IS("get")) status = tl_get(store, words[1], SECONDS(2), (tl_value **)&made);
    else if (IS("attach")) status = tl_attach(store, words[1], (tl_value **)&made);
    else if (IS("member")) status = tl_member(THING(1), words[2], (tl_value **)&made);
    else if (IS("member_at")) status = tl_member_at(THING(1), NUMBER(2), (tl_value **)&made);
    else if (IS("slice")) status = tl_slice(THING(1), words[2], (tl_value **)&made);
    else if (IS("to_dlpack")) status = tl_to_dlpack(THING(1), (DLManagedTensorVersioned **)&made);
    else if (IS("seal")) status = tl_seal(THING(1));
    else if (IS("channel_open"))
        status = tl_channel_open(store, words[1], NUMBER(2), (tl_channel **)&made);
    else if (IS("send_loan")) status = tl_send_loan(THING(1), THING(2), words[3], SECONDS(4));
    else if (IS("wait_for_subscribers"))
        status = tl_wait_for_subscribers(THING(1), NUMBER(2), SECONDS(3));
    else if (IS("finish")) status = tl_finish(THING(1));
    else if (IS("subscribe")) status = tl_subscribe(THING(1), NUMBER(2), (tl_subscription **)&made);
    else if (IS("subscribe_named"))
        status = tl_subscribe_named(THING(1), words[2], NUMBER(3), (tl_subscription **)&made);
    else if (IS("receive")) status = tl_receive(THING(1), SECONDS(2), (tl_value **)&made);
    else if (IS("claim")) status = tl_claim(THING(1), SECONDS(2), (tl_value **)&made);
    else if (IS("settle")) status = tl_settle(THING(1), NUMBER(2));
    else if (IS("missed")) fprintf(out, "%" PRIu64, tl_missed(THING(1)));
    else if (IS("send_numbers")) status = send_numbers(THING(1), NUMBER(2), NUMBER(3));
    else if (IS("take_numbers")) status = take_numbers(THING(1), NUMBER(2), words[3]);
    else if (IS("show_managed")) show_managed(out, THING(1));
    else if (IS("delete_managed")) ((DLManagedTensorVersioned *)THING(1))->deleter(THING(1));
    else if (IS("send"))
        n = read_tensors(4), status = tl_send(THING(1), tensors, n, words[2], SECONDS(3));
    else if (IS("loan"))
        n = read_tensors(3), status = tl_loan(THING(1), tensors, n, SECONDS(2), (tl_value **)&made);
    else if (IS("put") || IS("create")) {
        tl_options given = options();
        n = read_tensors(7);
        if (IS("create"))
            status = tl_create(store, words[1], tensors, n, &given, (tl_value **)&made);
        else if (!(status = tl_put(store, words[1], tensors, n, &given, &version)))
            fprintf(out, "%" PRIu64, version);
    } else if (
        IS("put_managed")) { /* as a producer might give it: code, bits, lanes, device, major */
        read_tensors(7);
        DLManagedTensorVersioned managed = {{NUMBER(6), 0}, NULL, NULL, 0, {
            words[12], {NUMBER(5), 0}, tensors->ndim, {NUMBER(2), NUMBER(3), NUMBER(4)},
            (int64_t *)tensors->shape, (int64_t *)tensors->strides, NUMBER(13),
        }};
        TRY(tl_from_dlpack(&managed, tensors));
        status = tl_put(store, words[1], tensors, 1, NULL, NULL);
    } else if (IS("show")) {
        const tl_value *value = THING(1);
        fprintf(out, "%" PRIu64 ",", value->version);
        text(out, value->metadata, strlen(value->metadata)), show(out, value);
    } else if (IS("fill")) {
        DLManagedTensorVersioned *managed;
        const char *from = words[2];
        TRY(tl_to_dlpack(THING(1), &managed));
        if (managed->dl_tensor.data)
            visit(&managed->dl_tensor, managed->dl_tensor.data, 0, NULL, &from);
        managed->deleter(managed);
    } else if (IS("churn")) {
        pthread_t threads[4];
        for (intptr_t i = 0; i < 4; i++)
            CHECK(!pthread_create(&threads[i], NULL, churn, (void *)i));
        for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    } else if (IS("become")) {
        CHECK(!setgroups(0, NULL) && !setegid(NUMBER(1)) && !seteuid(NUMBER(1)));
    } else if (
        IS("fork")) { /* the child replies, and takes the requests until it is told to exit */
        int outcome = 0;
        pid_t child = fork();
        if (child) CHECK(waitpid(child, &outcome, 0) == child);
        fprintf(out, "%d", child ? outcome : getpid());
    } else if (IS("fork_scribbler")) { /* which zeroes a tensor's first byte once it is resumed */
        pid_t child = fork();
        if (!child) raise(SIGSTOP), *(char *)((tl_value *)THING(1))->tensor.data = 0, _exit(0);
        fprintf(out, "%d", waitpid(child, NULL, WUNTRACED));
    } else if (IS("resume")) {
        int outcome;
        CHECK(!kill(NUMBER(1), SIGCONT) && waitpid(NUMBER(1), &outcome, 0) > 0 && !outcome);
    } else if (IS("exit")) _exit(0);
    else CHECK(!"a command");
    if (made == &made) return status;
    CHECK(!status != !made);
    fprintf(out, "%" PRIdPTR, (intptr_t)made);
    return status;
}

int main(void) {
    while (fread(&count, 8, 1, stdin)) {
        words = calloc(count, sizeof *words), sizes = calloc(count, sizeof *sizes);
        for (int64_t i = 0; i < count; i++) {
            CHECK(fread(&sizes[i], 8, 1, stdin));
            if (sizes[i] < 0) continue;
            words[i] = calloc(sizes[i] + 1, 1);
            CHECK(fread(words[i], 1, sizes[i], stdin) == (size_t)sizes[i]);
        }
        char *reply;
        size_t size;
        FILE *out = open_memstream(&reply, &size);
        tl_status status = call(out);
        fclose(out);
        printf("%d %s\n", status, status ? tl_error() : size ? reply : "None");
        fflush(stdout);
        for (int64_t i = 0; i < count; i++) free(words[i]);
        free(words), free(sizes), free(reply);
    }
    tl_close(store);
    return seteuid(getuid()); /* so that the search for leaks may trace this process */
}

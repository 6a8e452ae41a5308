/* A camera in C, which is C++ too, that captures each frame straight into a channel's memory.
 *
 * c_camera.py builds it, runs it and receives the frames.
 */
#include <stdio.h>
#include <string.h>
#include <tensorlib.h>

enum { FRAMES = 200, HEIGHT = 1080, WIDTH = 1920 };

/* Stands in for a driver. A bright row moves down the picture. */
static void capture(uint8_t *pixels, int number) {
    memset(pixels, 0, HEIGHT * WIDTH * 3); /* the memory may hold an earlier frame */
    memset(pixels + number * WIDTH * 3, 255, WIDTH * 3);
}

static tl_status send_frame(tl_channel *camera, int number) {
    const int64_t shape[] = {HEIGHT, WIDTH, 3};
    const tl_tensor like = {NULL, TL_UINT8, 3, shape, NULL, NULL}; /* no data, strides or key */
    char metadata[32];
    snprintf(metadata, sizeof metadata, "{\"number\": %d}", number);

    tl_value *frame;
    tl_status status = tl_loan(camera, &like, 1, 60, &frame); /* waits for a slow subscriber */
    if (status) return status;
    capture((uint8_t *)frame->tensor.data, number);
    status = tl_send_loan(camera, frame, metadata, 60);
    tl_release(frame);
    return status;
}

int main(int argc, char **argv) {
    tl_store *store;
    tl_channel *camera = NULL;
    tl_status status = tl_open(argc > 1 ? argv[1] : NULL, NULL, &store);
    if (!status) status = tl_channel_open(store, "camera", 4, &camera);
    if (!status) status = tl_wait_for_subscribers(camera, 1, 60);
    for (int number = 0; !status && number < FRAMES; number++) status = send_frame(camera, number);
    if (!status) status = tl_finish(camera);
    if (status) fprintf(stderr, "camera: %s\n", tl_error());
    tl_channel_close(camera);
    tl_close(store);
    return status != TL_OK;
}

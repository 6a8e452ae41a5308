"""One camera, with a recorder, a display and three detectors that all read the same frames.

python examples/camera.py
"""

import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import tensorlib as tl

FRAMES, DETECTORS = 200, 3


def capture(camera):
    """Stands in for a driver. A bright row moves down the picture."""
    for number in range(FRAMES):
        # It waits here while the recorder or the detectors are behind.
        with camera.loan((1080, 1920, 3), "uint8") as frame:
            frame[:] = 0  # the memory may hold an earlier frame
            frame[number] = 255


def bright_row(frame):
    return int(frame.numpy()[:, 0, 0].argmax())


def record(camera):
    """It needs every frame, in order."""
    with camera.subscribe() as frames:
        return [bright_row(frame) for frame in frames]


def display(camera):
    """It is slow, and wants only the newest frame. The camera never waits for it."""
    shown = None
    with camera.subscribe(lossy=True) as frames, suppress(tl.EndOfStream):
        while True:
            shown = bright_row(frames.receive(newest=True))
            time.sleep(1 / 30)
    return shown, frames.missed


def detect(camera):
    """The detectors share the frames. A frame whose detector fails goes out again."""
    found = []
    with camera.subscribe("detectors") as frames, suppress(tl.EndOfStream):
        while True:
            with frames.claim() as frame:
                found.append(bright_row(frame))
    return found


def main():
    with ProcessPoolExecutor(2 + DETECTORS) as pool, tl.temporary_store() as store:
        camera = store.channel("camera", depth=4)
        recorder, screen = pool.submit(record, camera), pool.submit(display, camera)
        detectors = [pool.submit(detect, camera) for _ in range(DETECTORS)]
        try:
            camera.wait_for_subscribers(2 + DETECTORS, timeout=60)
            capture(camera)
        finally:
            camera.finish()  # which ends the subscribers' loops

        rows = list(range(FRAMES))
        print("recorded every frame in order:", recorder.result() == rows)
        found = sorted(row for job in detectors for row in job.result())
        print("detected each frame once:", found == rows)
        print("displayed frame {} last, and skipped {}".format(*screen.result()))


if __name__ == "__main__":
    main()

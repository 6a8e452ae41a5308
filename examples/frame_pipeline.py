"""Video frames from two cameras to three detectors, through a bounded queue.

python examples/frame_pipeline.py
"""

from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensorlib as tl

CAMERAS, DETECTORS, FRAMES = 2, 3, 100


def camera(frames, index):
    """Stands in for a decoder. A bright row moves down the picture."""
    for number in range(FRAMES):
        image = np.zeros((1080, 1920, 3), np.uint8)
        image[number] = 255
        frames.put({"image": image, "camera": index, "number": number})  # waits while it is full


def detector(frames):
    found = []
    while frame := frames.get(timeout=60):  # no copy; freed when the frame is dropped
        row = int(frame["image"].numpy()[:, 0, 0].argmax())
        found.append((frame["camera"], frame["number"], row))
    return found


def main():
    with tl.temporary_store() as store, ProcessPoolExecutor(CAMERAS + DETECTORS) as pool:
        frames = store.queue("frames", maxsize=4)
        detectors = [pool.submit(detector, frames) for _ in range(DETECTORS)]
        for job in [pool.submit(camera, frames, index) for index in range(CAMERAS)]:
            job.result()
        for _ in detectors:
            frames.put({})  # an empty item tells one detector to stop
        found = [item for job in detectors for item in job.result()]
    right = {(index, number) for index, number, row in found if row == number}
    print(f"{len(found)} frames received; the row was found in {len(right)}")


if __name__ == "__main__":
    main()

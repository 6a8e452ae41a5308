"""A C program lends frames to this one, which reads them with no copy. It needs a C compiler.

python examples/c_camera.py
"""

import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import tensorlib as tl


def main():
    with tempfile.TemporaryDirectory() as folder, tl.temporary_store() as store:
        source, program = Path(__file__).with_suffix(".c"), Path(folder, "camera")
        options = ["-O1", "-Wall", "-pthread", "-I", tl.get_include()]
        subprocess.run(["cc", *options, source, "-o", program], check=True)

        seen: list[bool] = []
        shape: tuple[int, ...] = ()
        frames = store.channel("camera", depth=4).subscribe()
        with subprocess.Popen([program, store.path]), frames, suppress(tl.EndOfStream):
            while True:
                frame = frames.receive(timeout=60, kind=tl.Tensor)
                shape, bright_row = frame.shape, frame.numpy()[:, 0, 0].argmax()
                seen.append(bright_row == frame.metadata["number"] == len(seen))
        print(f"{sum(seen)} of {len(seen)} frames of {shape} came whole and in order")


if __name__ == "__main__":
    main()

"""What load and save do with their paths."""

import os
import stat

import numpy as np
import pytest
from support import MIB, pattern, python
from support.files import FOUR, INDEX

import tensorlib as tl
from tensorlib._formats import files


def test_load_takes_the_options_of_put_and_explains_bad_paths(store, tmp_path):
    (path := tmp_path / "t.npy").write_bytes(FOUR)
    store.load("t", path, metadata={"a": 1}, mutable=True)
    assert store.get("t", writable=True).metadata == {"a": 1}
    with pytest.raises(tl.AlreadyExists):
        store.load("t", path, replace=False)
    with pytest.raises(tl.InvalidInput, match="no columns"):
        store.load("t", path, columns=["a"])
    with pytest.raises(FileNotFoundError, match="absent"):
        store.load("t", tmp_path / "absent")
    with pytest.raises(tl.InvalidInput, match="folder"):
        store.load("t", tmp_path)
    os.mkfifo(tmp_path / "pipe.npy")
    for action in (store.load, store.save):
        with pytest.raises(tl.InvalidInput, match="regular file"):
            action("t", tmp_path / "pipe.npy")
    with pytest.raises(tl.InvalidInput, match=r"\.npy"):
        store.save("t", tmp_path / "t.pt")


def test_save_replaces_a_file_whole_and_keeps_its_mode_and_links(store, tmp_path):
    (path := tmp_path / "t.npy").write_bytes(FOUR)
    path.chmod(0o640)
    (link := tmp_path / "link.npy").symlink_to(path)
    store.put("t", [1, 2])
    with path.open("rb") as earlier:
        store.save("t", link)
        assert earlier.read() == FOUR
    assert np.load(path).tolist() == [1, 2] and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert link.is_symlink() and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("name", ["b.safetensors", "b.parquet", INDEX])
@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_fails_halfway_leaves_the_old_file(store, tmp_path, name, killed):
    store.put("b", {"small": np.ones(MIB, bool)})
    store.save("b", tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    store.put("b", {"small": np.zeros(MIB, bool), "large": pattern(8 * MIB).view("u8")})
    code = """
        import resource, signal
        if sys.argv[3] == "True":
            signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))
        try:
            tl.connect(sys.argv[1]).save("b", sys.argv[2], shard_size="1MiB")
        except OSError as error:
            print(error)
    """
    with python(code, store.path, tmp_path / name, killed) as process:
        output = process.stdout.read()
    assert {path: path.read_bytes() for path in before} == before
    if killed:
        assert process.returncode == -9
    else:
        assert "too large" in output and set(tmp_path.iterdir()) == set(before)


@pytest.mark.parametrize("name", ["t.npz", "t.arrow", "m.safetensors.index.json"])
def test_progress_adds_up_to_the_bytes_written(store, tmp_path, name):
    store.put("b", {"x": np.arange(1000), "y": np.ones(1000)})
    sizes, folder = [], tmp_path / "saved"
    folder.mkdir()
    files.save_file(store.get("b"), folder / name, None, 8000, sizes.append)
    assert sum(sizes) == sum(path.stat().st_size for path in folder.iterdir()) > 16000

import errno
import os

import pytest

from kernwatch import files


def test_a_file_is_replaced_only_by_a_whole_one(tmp_path):
    path = tmp_path / "new folder" / "steps.json"
    files.write_whole(path, b"old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as unfinished:
        unfinished.write_bytes(b"ha")
        raise KeyboardInterrupt
    assert (path.read_bytes(), list(path.parent.iterdir())) == (b"old", [path])
    files.write_whole(path, b"new")
    assert (path.read_bytes(), list(path.parent.iterdir())) == (b"new", [path])


@pytest.mark.parametrize(("code", "tolerated"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_only_a_folder_that_cannot_be_synced_is_tolerated(tmp_path, monkeypatch, code, tolerated):
    def fsync(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=os.strerror(code)):
        files.write_whole(tmp_path / "file", b"new")
    assert not list(tmp_path.iterdir())
    if tolerated:
        files.sync(tmp_path)
    else:
        with pytest.raises(OSError, match=os.strerror(code)):
            files.sync(tmp_path)

"""Saving treats the path as any other writer would, and loading fails in one way only."""

import io
import os
import stat
import zipfile

import chex
import numpy as np
import pytest
from reference import problem

from jaxmlr import Summary, summarize

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and pipes")


@pytest.fixture(scope="module")
def summary():
    return summarize(*problem(40, 4, 2))


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666], ids=oct)
def test_saving_over_a_file_keeps_its_permissions(mode, summary, tmp_path):
    path = tmp_path / "summary"
    path.touch()
    path.chmod(mode)
    summary.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode and Summary.load(path).count == 40


@posix
def test_a_new_file_gets_the_usual_permissions(summary, tmp_path):
    summary.save(tmp_path / "summary")
    (tmp_path / "other").touch()
    assert (tmp_path / "summary").stat().st_mode == (tmp_path / "other").stat().st_mode


@posix
def test_a_pipe_is_written_to_and_not_replaced(summary, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    # The reader is there first, and the file fits in the pipe's buffer, so neither end waits.
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        summary.save(pipe)
        assert pipe.is_fifo()
        (tmp_path / "copy").write_bytes(reader.read())
    chex.assert_trees_all_equal(Summary.load(tmp_path / "copy"), summary)


def test_the_longest_name_works(summary, tmp_path):
    path = tmp_path / ("s" * 255)
    summary.save(path)
    assert Summary.load(path).count == 40 and list(tmp_path.iterdir()) == [path]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npy_claiming(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(32)


BAD_ENTRIES = {
    "empty": b"",
    "text": b"no array here",
    "cut header": npy(np.ones(4))[:40],
    "unclosed header": npy(np.ones(4)).replace(b"}", b"("),
    "cut data": npy(np.ones(4))[:-9],
    "terabytes": npy_claiming((1 << 42,)),
    "beyond int64": npy_claiming((1 << 70,)),
    "matrix of strings": npy(np.full((3, 3), "a")),
}


@pytest.mark.parametrize("damage", BAD_ENTRIES)
def test_any_damaged_entry_raises_value_error(damage, summary, tmp_path):
    summary.save(good := tmp_path / "good")
    with zipfile.ZipFile(good) as source:
        for spoilt in source.namelist():
            with zipfile.ZipFile(tmp_path / "bad", "w") as target:
                for name in source.namelist():
                    target.writestr(name, BAD_ENTRIES[damage] if name == spoilt else source.read(name))
            with pytest.raises(ValueError, match="bad"):
                Summary.load(tmp_path / "bad")


def test_a_flipped_bit_raises_value_error_or_changes_nothing(summary, tmp_path):
    summary.save(path := tmp_path / "summary")
    content, refused = path.read_bytes(), 0
    for at in range(0, len(content), 7):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        try:
            chex.assert_trees_all_equal(Summary.load(path), summary)
        except ValueError:
            refused += 1
    assert refused > len(content) / 7 / 2

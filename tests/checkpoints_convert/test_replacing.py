"""Replacing files on drives that lack something."""

import errno
import os

import pytest

from checkpoints_convert.files.replacing import replace_pair


def test_a_drive_need_not_flush_but_must_not_fail_to(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", refuse)
    code = errno.EINVAL
    replace_pair(tmp_path, {"data": b"old", "config": b"old"})
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output error"):
        replace_pair(tmp_path, {"data": b"new", "config": b"new"})
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"data": b"old", "config": b"old"}

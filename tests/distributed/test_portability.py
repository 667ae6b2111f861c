"""Pythons that lack some of Linux's calls, and systems that lack them all."""

import os
import subprocess
import sys

import pytest

import replaydb as rdb
from replaydb.distributed import RateLimit

WITHOUT_LINUX = """
import mmap, os, select, socket, sys, tempfile
import numpy as np

for module, names in {
    os: "memfd_create pidfd_open eventfd sched_getaffinity posix_fallocate posix_fadvise fdatasync pipe2 "
    "copy_file_range splice getxattr O_DIRECT O_TMPFILE O_PATH O_NOATIME",
    socket: "SO_PEERCRED MSG_NOSIGNAL MSG_CMSG_CLOEXEC SOCK_CLOEXEC",
    select: "epoll",
    mmap: "MADV_DONTFORK MADV_REMOVE MADV_HUGEPAGE MAP_POPULATE",
}.items():
    for name in names.split():
        vars(module).pop(name, None)

import replaydb as rdb, replaydb.cli, replaydb.distributed, replaydb.formats

with tempfile.TemporaryDirectory() as path:
    with rdb.Buffer(9, path, fields={"x": rdb.Field(compress=True)}) as buf:
        buf.add(x=np.arange(999) % 5)
    with rdb.open(path) as buf:
        print(buf.sample(1)["x"].sum())
"""


def test_a_buffer_needs_no_name_that_only_linux_has():
    assert int(subprocess.check_output([sys.executable, "-c", WITHOUT_LINUX])) == 1996


def test_share_works_in_a_python_built_for_an_old_c_library(monkeypatch):
    for name in ("memfd_create", "pidfd_open"):
        monkeypatch.delattr(os, name, raising=False)
    with rdb.Buffer(10) as buf, buf.share(rate_limit=RateLimit()).connect() as conn:
        conn.extend(x=[3, 3])
        assert conn.sample(2)["x"].tolist() == [3, 3]


def test_share_says_where_it_works(monkeypatch):
    with rdb.Buffer(10) as buf, monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        with pytest.raises(rdb.StateError, match="needs Linux or macOS, and this is win32"):
            buf.share()

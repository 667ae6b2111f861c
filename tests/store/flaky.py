"""flaky://, a remote file system like SFTP: it has directories, and shows half-written files."""

from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

_local = LocalFileSystem()


class FlakyFileSystem(AbstractFileSystem):
    """Calls `before(operation, path)`, which may raise or block. A write is half done by then."""

    protocol = "flaky"

    @staticmethod
    def before(operation, path):
        pass

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("flaky://").partition("/")[2].partition("?")[0]

    def ls(self, path, detail=True):
        self.before("ls", path)
        return _local.ls(path, detail=detail)

    def cat_file(self, path):
        self.before("read", path)
        return Path(path).read_bytes()

    def get_file(self, path, target):
        data = Path(path).read_bytes()
        Path(target).write_bytes(data[: len(data) // 2])
        self.before("get", path)
        Path(target).write_bytes(data)

    def pipe_file(self, path, data):
        Path(path).write_bytes(data[: len(data) // 2])
        self.before("put", path)
        Path(path).write_bytes(data)

    def put_file(self, source, path):
        self.pipe_file(path, Path(source).read_bytes())

    def makedirs(self, path, exist_ok=False):
        _local.makedirs(path, exist_ok=exist_ok)

    def mv(self, source, path):
        self.before("mv", path)
        Path(source).replace(path)

    def rm_file(self, path):
        self.before("rm", path)
        Path(path).unlink()

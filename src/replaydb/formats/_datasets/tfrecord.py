"""TFRecord files and the `tf.train.Example` messages in them, read without TensorFlow."""

import functools
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._extras import require
from replaydb.formats._source import FormatError

_HEADER = struct.Struct("<QI")  # The record's length, and the checksum of that.
_CHECKSUM = struct.Struct("<I")
_LISTS = {"bytes_list": "TYPE_BYTES", "float_list": "TYPE_FLOAT", "int64_list": "TYPE_INT64"}


@dataclass(frozen=True)
class Record:
    path: Path
    position: int
    size: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.position)
            data, checksum = file.read(self.size), file.read(_CHECKSUM.size)
        if checksum != _CHECKSUM.pack(masked_checksum(data)):
            raise FormatError("it is damaged: its checksum does not match.")
        return data


def masked_checksum(data: bytes) -> int:
    crc: int = require("google_crc32c", "datasets").value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def records(path: Path) -> Iterator[Record]:
    """Reads only their headers. After those that it finds, it raises if the file does not end with them."""
    end, position = path.stat().st_size, 0
    with path.open("rb", buffering=0) as file:
        while position < end:
            file.seek(position)
            header = file.read(_HEADER.size)
            size, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            if len(header) == _HEADER.size and checksum != masked_checksum(header[:8]):
                raise FormatError(f"{path} is damaged at byte {position:,}, or is not a TFRecord file.")
            start = position + _HEADER.size
            position = start + size + _CHECKSUM.size
            if position > end:
                raise FormatError(f"{path} is cut short, in the middle of a record.")
            yield Record(path, start, size)


class Example(Mapping[str, NDArray[Any]]):
    """By name, a flat array of float32, int64 or `bytes`."""

    def __init__(self, data: bytes) -> None:
        try:
            example = _example_class().FromString(data)
        except require("google.protobuf.message", "datasets").DecodeError as error:
            raise FormatError(f"it is not a tf.train.Example: {error}") from error
        self._features = {own.key.decode(errors="replace"): own.value for own in example.features.feature}

    def __getitem__(self, name: str) -> NDArray[Any]:
        kind = self._features[name].WhichOneof("kind") or "bytes_list"
        values = getattr(self._features[name], kind).value
        if kind == "bytes_list":
            return np.fromiter(values, object, len(values))
        return np.array(values, np.float32 if kind == "float_list" else np.int64)

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)


@functools.cache
def _example_class() -> Any:
    """In a pool of its own, so that it cannot clash with TensorFlow's. A map is a list of entries."""
    descriptors, pools, factory = (
        require(f"google.protobuf.{name}", "datasets")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")

    def holds(name: str, number: int, kind: str, **more: Any) -> dict[str, Any]:
        typed = (
            {"type": kind} if kind.startswith("TYPE_") else {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
        )
        return {"name": name, "number": number, "label": "LABEL_OPTIONAL", **typed, **more}

    for name, kind in _LISTS.items():
        file.message_type.add(name=name, field=[holds("value", 1, kind, label="LABEL_REPEATED")])
    choices = [holds(name, number, name, oneof_index=0) for number, name in enumerate(_LISTS, 1)]
    file.message_type.add(name="Feature", field=choices, oneof_decl=[{"name": "kind"}])
    file.message_type.add(name="Entry", field=[holds("key", 1, "TYPE_BYTES"), holds("value", 2, "Feature")])
    file.message_type.add(name="Features", field=[holds("feature", 1, "Entry", label="LABEL_REPEATED")])
    file.message_type.add(name="Example", field=[holds("features", 1, "Features")])
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))

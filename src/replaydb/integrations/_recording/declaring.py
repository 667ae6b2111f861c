"""Declares the fields that a space needs, in a buffer that has no row yet."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from replaydb._engine import columns
from replaydb._engine.engine import Engine
from replaydb._engine.options import declarations
from replaydb.buffer import Buffer, engine_of
from replaydb.distributed import Connection, ShardedBuffer
from replaydb.distributed._declaring import change_on_every_shard, declared_by_owner
from replaydb.errors import SchemaError
from replaydb.schema import Field, Path, declaration_for, is_object


def declare(buf: Any, wanted: Mapping[Path, Field]) -> None:
    """What its user has declared wins. A buffer that has fields stays as it is."""

    def change(engine: Engine) -> None:
        with engine.lock:
            engine.table.check_writable()
            if not engine.fields and (lacking := _lacking(declarations(engine.contents.options), wanted)):
                columns.declare(engine.contents, lacking)

    if not wanted or buf.fields:
        return
    if isinstance(buf, Buffer):
        change(engine_of(buf))
    elif isinstance(buf, ShardedBuffer):
        change_on_every_shard(buf, change)
    elif isinstance(buf, Connection) and (lacking := _lacking(declared_by_owner(buf), wanted)):
        listed = ", ".join(f"{name!r}: rdb.{_as_code(field)}" for name, field in lacking.items())
        raise SchemaError(
            "The environment's values vary in size, and a connection cannot declare fields. Make the shared "
            f"buffer with fields={{{listed}}}"
        )


def _lacking(declared: Mapping[str, Field], wanted: Mapping[Path, Field]) -> dict[str, Field]:
    lacking: dict[str, Field] = {}
    for path, field in wanted.items():
        name, (_, own) = "/".join(path), declaration_for({**declared, **lacking}, path)
        if is_object(own) or own.shape is not None or any(each.startswith(f"{name}/") for each in declared):
            continue
        if own.dtype is None or not is_object(field):
            lacking[name] = replace(
                own, shape=field.shape, dtype=field.dtype if own.dtype is None else own.dtype
            )
    return lacking


def _as_code(field: Field) -> str:
    return "Field(dtype=object)" if is_object(field) else f"Field(shape={field.shape}, dtype='{field.dtype}')"

"""Chooses how each of an import's image fields is kept, and decodes those that are not to stay encoded."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from replaydb._images import video
from replaydb._images.frame import Frame
from replaydb._images.geometry import geometry_of
from replaydb.errors import SchemaError
from replaydb.formats._columns import flatten, nest
from replaydb.formats._images import decoded, encoding_of, is_image
from replaydb.formats._shapes.common import peeked, sliced
from replaydb.formats._source import SKIP_BAD, Block, FormatError, Source, rows_per_block, warn
from replaydb.schema import Field, declaration_for, is_lossy, is_object, path_of

Conversion = Callable[[Any, str], Any]


def with_images_kept(source: Source, given: Mapping[str, Field], compress: Any) -> Source:
    """Encoded images stay as they are, and others are compressed losslessly.

    `compress` says otherwise for every image, and `given` for those that it declares.
    """
    for_all = compress if compress is None or isinstance(compress, Field) else Field(compress=compress)
    source, first = peeked(source)
    fields, conversions, row_bytes = dict(source.fields), dict[str, Conversion](), 0
    has_images = False
    for name, values in first.items():
        own, (key, asked) = (
            declaration_for(source.fields, path_of(name))[1],
            declaration_for(given, path_of(name)),
        )
        encoding = None if is_object(asked) or is_object(own) else encoding_of(values)
        if encoding:
            example = _located(decoded, values[:1], name, None)
        elif isinstance(values, np.ndarray) and (is_image(values.shape[1:], values.dtype) or is_lossy(asked)):
            example = values[:1]
        else:
            continue
        is_chosen = key is not None or for_all is not None
        wish = for_all if key is None else asked
        if wish and is_lossy(wish) and wish.stack_axis is None and _is_an_undeclared_stack(own, example):
            fields[name] = own = dataclasses.replace(own, stack_axis=0, stack_size=example.shape[1])
        if key is None:
            asked = _unasked(own, encoding, example, for_all)
            fields[name] = dataclasses.replace(own, compress=asked.compress, quality=asked.quality)
            if wish and is_lossy(wish) and not is_lossy(asked) and not _is_depth(example):
                warn(
                    f"{name!r} was not compressed as {wish.compress}, which takes only grey or RGB pictures "
                    "of whole numbers from 0 to 255. For a stack of them, declare stack_axis with fields=."
                )
        has_images = True
        is_transcoded = is_chosen and encoding == "video" and not _is_as_asked(values[0], asked)
        if encoding == "png" or is_transcoded or (encoding and not is_lossy(asked)):
            conversions[name] = partial(_as_pixels, shape=own.shape or example.shape[1:])
            row_bytes += example.nbytes
        elif is_lossy(asked) and example.dtype != np.uint8:
            conversions[name] = _as_bytes
            fields[name] = dataclasses.replace(fields.get(name, own), dtype=None)
    if for_all and for_all.compress and not has_images:
        warn("compress changed nothing, since the source has no images. To compress a field, declare it.")
    blocks = _converted(source, conversions, rows_per_block(row_bytes)) if conversions else source.blocks
    return dataclasses.replace(source, blocks=blocks, fields=fields)


def _unasked(own: Field, encoding: str | None, example: Any, for_all: Field | None) -> Field:
    if own.mutable:
        return Field()
    is_picture = geometry_of(example.shape[1:], own.stack_axis, own.stack_size) and _holds_bytes(example)
    if for_all and (not is_lossy(for_all) or (is_picture and not _is_depth(example))):
        return for_all
    if own.compress:
        return own
    return Field(compress=True if encoding in (None, "png") else encoding)  # type: ignore[arg-type]


def _is_depth(example: Any) -> bool:
    return example.dtype != np.uint8 and 3 not in example.shape[1:]


def _is_an_undeclared_stack(own: Field, example: Any) -> bool:
    """Frames with their channels, after an axis for time, as in SERL."""
    shape = example.shape[1:]
    is_free = own.stack_axis is None and not own.mutable
    return is_free and len(shape) == 4 and shape[0] > 0 and bool(geometry_of(shape, 0, shape[0]))


def _is_as_asked(frame: Frame, asked: Field) -> bool:
    """A video that reads as quickly as one recorded here would gain nothing from a second loss."""
    group = video.group_of(frame)
    is_quick = group.format == "h264" and len(group.packets) <= 2
    return is_quick and asked.compress == "video" and asked.quality is None


def _holds_bytes(values: Any) -> bool:
    return bool(
        values.dtype == np.uint8 or ((values >= 0) & (values <= 255) & (values == np.trunc(values))).all()
    )


def _as_bytes(values: Any, where: str) -> Any:
    if not _holds_bytes(values):
        raise SchemaError(
            f"{where} cannot be compressed lossily: it holds more than whole numbers from 0 to 255"
        )
    return values.astype(np.uint8)


def _as_pixels(values: Any, where: str, shape: Any) -> Any:
    pixels = values if isinstance(values, np.ndarray) else decoded(values, where)
    if pixels.shape[1:3] != shape[:2] or pixels[0].size != np.prod(shape, dtype=np.int64):
        raise FormatError(f"A frame of {where} has shape {pixels.shape[1:]}, and those before it {shape}.")
    return pixels.reshape(len(pixels), *shape)


def _located(convert: Conversion, values: Any, name: str, origin: str | None) -> Any:
    try:
        return convert(values, f"{name!r} in {origin}" if origin else repr(name))
    except FormatError as error:
        error.args = (f"{error} {SKIP_BAD}",)
        raise


def _converted(source: Source, conversions: Mapping[str, Conversion], most: int) -> Iterator[Block]:
    """In smaller blocks, since frames grow manyfold."""
    for whole in source.blocks:
        for start in range(0, whole.count or 1, most):
            block = sliced(whole, start, min(start + most, whole.count))
            rows = flatten(block.rows)
            for name in conversions.keys() & rows.keys():
                rows[name] = _located(conversions[name], rows[name], name, block.origin)
            yield dataclasses.replace(block, rows=nest(rows))

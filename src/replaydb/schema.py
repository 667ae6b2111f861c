"""Fields: what users declare, and how the first row settles the rest."""

import copy
import dataclasses
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from replaydb._images.codecs import CODECS
from replaydb._images.coder import Coder, encoded_parts, shape_of
from replaydb._images.geometry import Geometry, geometry_of
from replaydb._store.format import objects
from replaydb._values import (
    as_array,
    as_dict,
    as_flag,
    as_rows,
    conform,
    is_dict,
    is_python_number,
    number_dtype,
)
from replaydb.errors import SchemaError

__all__ = ["Field"]

MAX_FIELDS = 4096
MAX_NESTING = 16
MAX_NAME = 256
MAX_AXES = 32
MAX_FRAMES = 4096
MAX_VALUE_BYTES = 1 << 30
MAX_ROW_BYTES = 1 << 32
PRESENCE = "replaydb:agents"  # A dict that users never see: which agents a row has.

Path: TypeAlias = tuple[str, ...]
# Dicts nested as the rows are, with each field's position in `Schema.fields` at the leaves.
Tree: TypeAlias = dict[str, "int | Tree"]


class IntKey(str):
    """A key that was given as an int, and is one again in batches."""

    __slots__ = ()


def plain_key(key: object) -> int | str | None:
    """A dict's key as its user wrote it; None for one that cannot be stored."""
    if isinstance(key, IntKey) or (isinstance(key, int | np.integer) and not isinstance(key, bool)):
        return int(key)
    return str.__str__(key) if isinstance(key, str) else None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Field:
    """Declares what the first row cannot tell about a field. Pass it as `Buffer(fields={name: Field(...)})`.

    Most fields need no declaration. The first row gives their shape and dtype:

    - Arrays and NumPy scalars keep their dtype. Floats that NumPy lacks, such as bfloat16, become float32.
    - Python numbers become bool, int64 or float64, but a `reward` becomes float32.
    - Lists, tuples, and torch or JAX arrays are taken as arrays.
    - Dicts nest, and their keys are strings or ints. A TensorDict or a Tianshou batch counts as a dict.

    In later rows, a float is cast to its field's float dtype. A cast that would change an integer or drop a
    fraction is a `SchemaError`.

    An object field holds *plain data*: None, bool, int, float, complex, str, bytes, arrays, and lists, tuples
    and dicts of them. A subclass of list, tuple, dict or array comes back as its base class.

    What could not be read back is a `SchemaError` when it is written, to a field or to `meta`. That includes
    an array with masked entries, a sparse tensor, a container that holds itself, and a dict whose keys are
    tensors or would collide.

    Attributes:
        shape: One row's shape. A `None` in it is a length that varies by row, which makes the field *ragged*.
        dtype: A NumPy number or bool dtype; or `object`, for plain data.
        mutable: `Buffer.update` may change it. Mutable values of a fixed shape are neither compressed nor
            shared between rows.
        stack_axis: This axis is a stack of frames. Equal frames are stored once.
        stack_size: How many frames are joined along that axis, if not one per index. Three RGB frames in 9
            channels have `stack_size=3`.
        compress: True is lossless, with the codec chosen from the data. `"small"` is lossless too, but
            smaller and slower. Fixed values under 256 bytes stay raw. `"jpeg"` and `"video"` are lossy, and
            need the `video` extra. They take uint8 pictures: grey or RGB, channels first or last, stacked or
            not. See docs/robots.md#choose-a-codec.
        quality: Of a lossy field, from 1 to 100. By default it is 90 for JPEG, and 80 for video.
        shared: It has no agent axis, so `agent=` leaves it whole.
        default: The value of a row that leaves the field out, which even the first row may. One number stands
            for every element.

    Raises:
        SchemaError: The keywords make no sense together, such as a lossy field that is mutable.

    Examples:
        >>> frames, points = rdb.Field(stack_axis=0, compress=True), rdb.Field(shape=(None, 3))
        >>> buf = rdb.Buffer(1000, fields={"obs/frames": frames, "obs/points": points})
        >>> row_id = buf.add(obs={"frames": np.zeros((4, 84, 84), np.uint8), "points": np.ones((500, 3))})
        >>> buf.fields["obs/frames"].shape
        (4, 84, 84)
    """

    shape: tuple[int | None, ...] | None = None
    dtype: Any = None
    mutable: bool = False
    stack_axis: int | None = None
    stack_size: int | None = None
    compress: bool | Literal["small", "jpeg", "video"] = False
    shared: bool = False
    default: Any = ...
    quality: int | None = None

    def __post_init__(self) -> None:
        try:
            if self.shape is not None:
                lengths = self.shape if np.iterable(self.shape) else [self.shape]
                self._set(
                    "shape", tuple(None if n is None else _as_index(n, "a length in shape") for n in lengths)
                )
            if self.dtype is not None:
                dtype = np.dtype(self.dtype)
                self._set("dtype", dtype if dtype.kind == "O" else number_dtype(dtype))
            for name in ("stack_axis", "stack_size", "quality"):
                if getattr(self, name) is not None:
                    self._set(name, _as_index(getattr(self, name), name))
            for name in ("mutable", "shared"):
                self._set(name, as_flag(getattr(self, name), name))
        except (TypeError, ValueError, SyntaxError) as error:
            raise SchemaError(f"bad Field: {error}") from None
        try:
            is_named = isinstance(self.compress, str) and self.compress in ("small", *CODECS)
            self._set("compress", str(self.compress) if is_named else as_flag(self.compress, "compress"))
        except (TypeError, ValueError):
            raise SchemaError(
                f'compress is True, False or "small", or the lossy "jpeg" or "video"; not {self.compress!r}'
            ) from None
        _check_lossy(self)
        if any(n is not None and n < 0 for n in self.shape or ()):
            raise SchemaError(f"shape {self.shape} has a negative length; write None for one that varies")
        if self.stack_size is not None and (self.stack_axis is None or self.stack_size < 1):
            raise SchemaError("stack_size is a positive number of frames, and needs a stack_axis")
        if is_object(self) and self.shape:
            raise SchemaError("a field with dtype=object has no shape")
        if self.stack_axis is not None and (is_object(self) or is_ragged(self)):
            raise SchemaError("stack_axis needs a fixed shape, not a ragged or object field")
        if has_default(self):
            self._set("default", _own_default(self))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _identity(self) -> tuple[Any, ...]:
        values = (getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "default")
        return *values, objects.encode(self.default, "a default") if has_default(self) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        shown = {name: str(value) if name == "dtype" else value for name, value in _given(self).items()}
        return f"Field({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def _given(field: Field) -> dict[str, Any]:
    """The keywords that say something."""
    values = {f.name: getattr(field, f.name) for f in dataclasses.fields(field)}
    return {
        name: value
        for name, value in values.items()
        if (has_default(field) if name == "default" else value is not None and value is not False)
    }


def _check_lossy(field: Field) -> None:
    if field.quality is not None and not (is_lossy(field) and 1 <= field.quality <= 100):
        raise SchemaError('quality is from 1 to 100, and needs compress="jpeg" or "video"')
    if is_lossy(field) and (field.mutable or is_ragged(field) or field.dtype not in (None, np.uint8)):
        raise SchemaError(
            f"compress={field.compress!r} is for uint8 pictures of a fixed shape, which are not mutable. "
            "compress=True takes any field, and loses nothing"
        )


def is_lossy(field: Field) -> bool:
    return field.compress in CODECS


def as_plain_array(field: Field) -> Field:
    """Neither compressed nor stacked."""
    return dataclasses.replace(field, compress=False, quality=None, stack_axis=None, stack_size=None)


def may_be_added(field: Field) -> bool:
    """Whether it is like those that `add_field` makes, and a late agent's. Copies know no more than that."""
    return field.mutable and has_default(field) and field == as_plain_array(field)


def pictures_of(field: Field) -> Geometry | None:
    """Of a resolved field: None unless it is grey or RGB frames."""
    if field.dtype != np.uint8 or is_ragged(field):
        return None
    return geometry_of(tuple(n or 0 for n in field.shape or ()), field.stack_axis, field.stack_size)


def coder_of(field: Field) -> Coder | None:
    """Of a resolved field."""
    geometry = pictures_of(field) if is_lossy(field) else None
    return geometry and Coder(str(field.compress), field.quality or 0, geometry)


def has_default(field: Field) -> bool:
    return field.default is not ...


def _own_default(field: Field) -> Any:
    """A copy, as it would be read back from a store."""
    default = field.default
    if not is_object(field) and not isinstance(default, int | float):
        default = as_array(default, "default")
    return objects.decode(objects.encode(default, "a default"))


def default_of(name: str, field: Field) -> Any:
    """A resolved field's default, as one row's value."""
    if is_object(field):
        return field.default
    array, shape = as_array(field.default, name), field.shape or ()
    try:
        if array.ndim == 0 and not is_ragged(field):
            return np.broadcast_to(conform(array, name, (), field.dtype), [n or 0 for n in shape])
        return conform(field.default, name, shape, field.dtype)
    except SchemaError as error:
        raise SchemaError(f"the default does not fit: {error}") from None


def _as_index(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def is_object(field: Field) -> bool:
    return field.dtype is not None and bool(field.dtype.hasobject)


def is_ragged(field: Field) -> bool:
    return None in (field.shape or ())


def value_bytes(field: Field) -> int:
    """The size of a resolved field's value; 0 where it varies."""
    if is_object(field) or is_ragged(field):
        return 0
    return math.prod(n or 0 for n in field.shape or ()) * int(field.dtype.itemsize)


def padding_of(field: Field) -> Any:
    """What a step that does not exist holds in a ragged or object field."""
    return None if is_object(field) else np.zeros([n or 0 for n in field.shape or ()], field.dtype)


def current_of(path: Path) -> Path | None:
    """`obs/camera` for `next_obs/camera`; None for a path with no `next_` in it."""
    for depth, key in enumerate(path):
        if key.startswith("next_"):
            return (*path[:depth], key.removeprefix("next_"), *path[depth + 1 :])
    return None


class Schema:
    """A buffer's resolved fields, in order, and how they nest."""

    def __init__(self, tree: Tree, fields: list[Field]) -> None:
        # A field that was added to a dict later has a later position than those that follow the dict.
        found = sorted(leaves(tree), key=lambda leaf: leaf[1] if isinstance(leaf[1], int) else -1)
        if [index for _, index in found] != list(range(len(fields))):
            raise SchemaError("the fields do not match their nesting")
        if not 0 < len(fields) <= MAX_FIELDS:
            raise SchemaError(f"a row needs between 1 and {MAX_FIELDS:,} fields, not {len(fields):,}")
        self.tree = tree
        self.paths = [path for path, _ in found]
        self.names = ["/".join(path) for path in self.paths]
        self.fields = [_resolved(name, field) for name, field in zip(self.names, fields, strict=True)]
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise SchemaError(f"two fields are both called {twice!r}: rename one")
        if sum(map(value_bytes, self.fields)) > MAX_ROW_BYTES:
            raise SchemaError(f"a row may take at most {MAX_ROW_BYTES >> 30} GiB")

    def by_name(self) -> dict[str, Field]:
        """The fields that users see."""
        found = zip(self.paths, self.names, self.fields, strict=True)
        return {name: field for path, name, field in found if path[0] != PRESENCE}

    def shared_paths(self) -> set[Path]:
        """Of the fields that are `shared`, and of the dicts that have only such fields."""
        shared: dict[Path, bool] = {}
        for path, field in zip(self.paths, self.fields, strict=True):
            for depth in range(1, len(path) + 1):
                shared[path[:depth]] = shared.get(path[:depth], True) and field.shared
        return {path for path, is_shared in shared.items() if is_shared}

    def under(self, key: str) -> list[int]:
        """The positions of a top-level field's leaves."""
        return [index for index, path in enumerate(self.paths) if path[0] == key]

    def with_fields(self, added: Mapping[Path, Field]) -> "Schema":
        tree = copy.deepcopy(self.tree)
        for index, path in enumerate(added, len(self.fields)):
            node = tree
            for key in path[:-1]:
                child = node.setdefault(key, {})
                if not isinstance(child, dict):
                    raise SchemaError(f"field {'/'.join(path)!r} cannot be added: {key!r} is not a dict")
                node = child
            if path[-1] in node:
                raise SchemaError(f"field {'/'.join(path)!r} cannot be added: there is one of that name")
            node[path[-1]] = index
        return Schema(tree, [*self.fields, *added.values()])


def leaves(tree: Mapping[str, Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, child in tree.items():
        path = _checked_path(prefix, key)
        if isinstance(child, dict):
            yield from leaves(child, path)
        else:
            yield path, child


def key_of(key: object, prefix: Path) -> str:
    """A key of the dict at `prefix`, as trees have it."""
    plain = plain_key(key)
    if plain is None or (isinstance(plain, int) and not prefix):
        where = f" in {'/'.join(prefix)!r} is not a str or an int" if prefix else " is not a str"
        raise SchemaError(f"the key {key!r}{where}: convert it, or declare Field(dtype=object)")
    return IntKey(plain) if isinstance(plain, int) else plain


def _checked_path(prefix: Path, given: object) -> Path:
    key = given if type(given) is str else key_of(given, prefix)
    if len(key) > MAX_NAME or any("\ud800" <= letter <= "\udfff" for letter in key):
        raise SchemaError(
            f"the field name {key[:40]!r} is not valid Unicode of at most {MAX_NAME} characters"
        )
    if len(prefix) == MAX_NESTING:
        raise SchemaError(f"field {'/'.join(prefix)!r} nests dicts more than {MAX_NESTING} deep")
    return (*prefix, key)


def _resolved(name: str, field: Field) -> Field:
    if field.shape is None or field.dtype is None:
        raise SchemaError(f"field {name!r} has no shape or dtype")
    extent = math.prod(n or 1 for n in field.shape) * field.dtype.itemsize
    if len(field.shape) > MAX_AXES or extent > MAX_VALUE_BYTES:
        raise SchemaError(
            f"field {name!r} has shape {field.shape}, but a value may have at most {MAX_AXES} axes and "
            f"{MAX_VALUE_BYTES >> 30} GiB. For many rows at once, use extend()"
        )
    if has_default(field):
        default_of(name, field)
    field = field if field.stack_axis is None else _with_stack(name, field, field.shape, field.stack_axis)
    return _with_quality(name, field) if is_lossy(field) else field


def _with_quality(name: str, field: Field) -> Field:
    codec, geometry = CODECS[str(field.compress)], pictures_of(field)
    if geometry is None or max(geometry.size) > codec.LONGEST_SIDE:
        raise SchemaError(
            f"field {name!r} has shape {field.shape}, but compress={field.compress!r} takes frames of "
            f"(height, width), with 1 or 3 channels first or last, up to {codec.LONGEST_SIDE:,} a side. For "
            "a stack of frames, give its stack_axis"
        )
    return dataclasses.replace(field, quality=field.quality or codec.DEFAULT_QUALITY)


def _with_stack(name: str, field: Field, shape: tuple[int | None, ...], stack_axis: int) -> Field:
    if not -len(shape) <= stack_axis < len(shape):
        raise SchemaError(f"field {name!r} has shape {field.shape}, so no stack_axis {field.stack_axis}")
    axis = stack_axis % len(shape)
    length = shape[axis] or 0
    frames = field.stack_size or length
    if not 0 < frames <= MAX_FRAMES or length % frames:
        raise SchemaError(
            f"axis {axis} of field {name!r} has length {length}, which is not a stack of {frames} equal "
            f"frames (at most {MAX_FRAMES:,}): check stack_axis and stack_size"
        )
    return dataclasses.replace(field, stack_axis=axis, stack_size=frames)


def checked_declarations(fields: Mapping[str, Any] | None) -> dict[str, Field]:
    """Flat names for what the user passed as `fields=`, which may nest."""
    if fields is None:
        return {}
    if not isinstance(fields, Mapping):
        raise SchemaError(f"fields maps names to rdb.Field(...), and cannot be a {type(fields).__name__}")
    declared = {"/".join(path): field for path, field in leaves(fields)}
    for name, field in declared.items():
        if not isinstance(field, Field):
            raise SchemaError(f"fields[{name!r}] must be an rdb.Field(...), not {field!r}")
    return declared


def declaration_for(declared: Mapping[str, Field], path: Path) -> tuple[str | None, Field]:
    """The nearest declaration: a field's own, its dict's, or that of the field that it follows."""
    for depth in range(len(path), 0, -1):
        for candidate in (path[:depth], current_of(path[:depth])):
            if candidate and (name := "/".join(candidate)) in declared:
                return name, declared[name]
    return None, Field()


def infer(row: Mapping[str, Any], declared: Mapping[str, Field], many: bool) -> Schema | None:
    """The schema of a first row, or of the first of many; None if there are none."""
    examples: list[tuple[Path, Field, Any]] = []
    seen: set[str | None] = set()
    tree = _collect(row, (), declared, examples, seen)
    absent = {name: field for name, field in declared.items() if name not in seen}
    if needed := [name for name, field in absent.items() if not has_default(field)]:
        raise SchemaError(f"missing field {needed[0]!r}: it is declared, but the first row has {list(row)}")
    if many and examples:
        lengths = {"/".join(path): len(as_rows(value, "/".join(path))) for path, _, value in examples}
        if not any(lengths.values()):
            return None
        if not all(lengths.values()):
            raise SchemaError(f"the fields have different numbers of rows: {lengths}")
    given = Schema(tree, [completed(path, field, value, many) for path, field, value in examples])
    return given.with_fields({path_of(name): from_default(name, field) for name, field in absent.items()})


def path_of(name: str) -> Path:
    return tuple(name.split("/"))


def from_default(name: str, field: Field) -> Field:
    """With the shape and dtype of its default, where it has none of its own."""
    return completed(path_of(name), field, field.default, False)


def _collect(
    node: Mapping[str, Any],
    prefix: Path,
    declared: Mapping[str, Field],
    examples: list[tuple[Path, Field, Any]],
    seen: set[str | None],
) -> Tree:
    """Adds each leaf to `examples`, and the names and declarations that it meets to `seen`."""
    tree: Tree = {}
    for key, value in node.items():
        path = _checked_path(prefix, key)
        source, field = declaration_for(declared, path)
        seen.update((source, "/".join(path)))
        if path[-1] in tree:
            raise SchemaError(f"two fields are both called {'/'.join(path)!r}: rename one")
        if is_dict(value) and not is_object(field):
            tree[path[-1]] = _collect(as_dict(value), path, declared, examples, seen)
        elif len(examples) == MAX_FIELDS:
            raise SchemaError(f"a row may have at most {MAX_FIELDS:,} fields")
        else:
            tree[path[-1]] = len(examples)
            examples.append((path, field, value))
    return tree


def completed(path: Path, field: Field, value: Any, many: bool) -> Field:
    if is_object(field):
        return dataclasses.replace(field, shape=())
    name = "/".join(path)
    if is_lossy(field):
        return _completed_lossy(name, field, as_rows(value, name)[0] if many else value)
    if many and is_ragged(field):
        value, many = (
            next((item for item in value if as_array(item, name).shape[:1] != (0,)), value[0]),
            False,
        )
    array = as_array(value, name)
    dtype = np.float32 if path[0] == "reward" and is_python_number(value) else array.dtype
    return dataclasses.replace(
        field,
        shape=array.shape[many:] if field.shape is None else field.shape,
        dtype=dtype if field.dtype is None else field.dtype,
    )


def _completed_lossy(name: str, field: Field, value: Any) -> Field:
    if parts := encoded_parts(value):
        shape = field.shape or shape_of(parts, name, field.stack_axis is not None)
    elif (array := as_array(value, name)).dtype == np.uint8 or field.dtype is not None:
        shape = array.shape if field.shape is None else field.shape
    else:
        raise SchemaError(
            f"field {name!r} was given {array.dtype} values, but compress={field.compress!r} is for uint8 "
            "pictures. Convert them; or for depth and other exact values, use compress=True"
        )
    return dataclasses.replace(field, shape=shape, dtype=np.uint8)


def are_alike(name: str, field: Field, other: Field) -> bool:
    """Equal, but for how their defaults are written."""

    def spelled_out(field: Field) -> Field:
        return dataclasses.replace(field, default=default_of(name, field)) if has_default(field) else field

    return spelled_out(field) == spelled_out(other)


def _agrees(name: str, stored: Field, declared: Field) -> bool:
    try:
        return are_alike(name, _resolved(name, dataclasses.replace(stored, **_given(declared))), stored)
    except SchemaError:
        return False


def check_agrees(schema: Schema, declared: Mapping[str, Field]) -> None:
    """Declarations given on reopening must not contradict the store's."""
    seen = {"/".join(path[:depth]) for path in schema.paths for depth in range(1, len(path) + 1)}
    agreed, disputed = set[str](), []
    for path, name, stored in zip(schema.paths, schema.names, schema.fields, strict=True):
        source, field = declaration_for(declared, path)
        if source is None:
            continue
        seen.add(source)
        if _agrees(name, stored, field):
            agreed.add(source)
        else:
            disputed.append((source, name, stored))
    for source, name, stored in disputed:
        # A field that came later does not take the declaration of its dict, or of the field that it follows.
        if not (source in agreed and source != name and may_be_added(stored)):
            raise SchemaError(
                f"field {name!r} is declared as {declared[source]}, but the store has {stored}. "
                "Leave the declaration out, or merge() this store into a new one"
            )
    if absent := [name for name in declared if name not in seen]:
        raise SchemaError(f"field {absent[0]!r} is declared, but the store has only {schema.names}")

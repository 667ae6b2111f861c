"""What reading returns."""

import copy
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb import _tensors
from replaydb._attrs import RowAttrs
from replaydb._kernels import ROW_BITS
from replaydb._values import conform

__all__ = ["Batch"]

# What a view may give. Each is None, an array or a dict of arrays, with a first axis of rows.
VIEW_ATTRIBUTES = ("discount", "steps", "mask", "masks", "first", "step_ids", "lengths", "alive", "attrs")
_IDS = ("ids", "step_ids")
# These are lists, like ragged fields, where a team's size varies.
_BY_AGENT = {"discount": np.float32, "steps": np.int64, "alive": np.bool_}

Ragged = Mapping[str, tuple[tuple[int | None, ...], np.dtype[Any]]]

# A buffer's batches share one tuple of names, which may be long. Keeping it keeps its id from being reused.
_name_arrays: dict[int, tuple[Sequence[int | str], NDArray[Any]]] = {}


def _as_array(names: Sequence[int | str]) -> NDArray[Any]:
    kept = _name_arrays.get(id(names))
    if kept is None:
        if len(_name_arrays) >= 8:
            _name_arrays.clear()
        numbered = all(isinstance(name, int) for name in names)
        kept = _name_arrays[id(names)] = names, np.array(names, np.int64 if numbered else object)
    return kept[1]


class _IdsFromJax:
    """Stands in for the ids of a batch that JAX has put together, where it has cut them to 32 bits."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: "Batch | None", _: type) -> Any:
        if batch is None or batch._leaves is None:
            return None
        low, high = batch._leaves[self._name], batch._leaves["high_bits"].get(self._name)
        jax = sys.modules["jax"]
        is_cut = isinstance(low, jax.Array) and low.dtype == np.int32
        may_be_cut = isinstance(low, np.ndarray | np.generic) and low.dtype in (np.int32, np.int64)
        if high is None or not (is_cut or may_be_cut):
            return low
        if isinstance(low, jax.core.Tracer):
            raise ValueError(
                f"batch.{self._name} do not fit JAX's 32 bits, since they tell the partition too. Read them "
                'outside jit, or call jax.config.update("jax_enable_x64", True)'
            )
        return np.asarray(high, np.int64) << 32 | np.asarray(low, np.int64) & 0xFFFFFFFF


class Batch(Mapping[str, Any]):
    """What reading returns: a mapping from field names to arrays, nested as they were written.

    You own the arrays, so you may change them. A ragged or object field is a list. `batch["obs/camera"]` is
    short for `batch["obs"]["camera"]`. As for any mapping, `len(batch)` counts the fields: the number of rows
    is `len(batch.ids)`.

    An attribute that the view does not give is None. Where a team's size varies, `discount`, `steps` and
    `alive` are lists of arrays, which `Batch.padded` pads.

    Attributes:
        ids: Each row's id, as int64 `[batch]`. For a window, it is that of the step that was drawn.
        discount: With `NStep`, what to multiply the next observation's value by. It is `gamma ** k`, or 0 if
            the episode terminated.
        steps: With `NStep`, that k: how many rewards were summed (int64).
        mask: With `Window` or `Episodes`, `[batch, steps]`. It is true at real steps, and false on padding.
        masks: With `Offsets`, such a mask for each name that the view was given.
        first: With `Window` or `Episodes`, `[batch, steps]`. It is true at the steps that begin an episode.
        step_ids: With `Window` or `Episodes`, `[batch, steps]`. It has every step's id, and -1 on padding.
        alive: With several agents, `[batch, agents]`. It is false for an agent that the row lacks, and after
            an agent's end. A view of several steps adds an axis of steps, and reading one agent drops the
            last axis.
        lengths: After `Batch.padded`, the true lengths of each ragged field, by flat name.
    """

    ids: NDArray[np.int64] = _IdsFromJax()  # type: ignore[assignment]
    discount: Any = None
    steps: Any = None
    mask: Any = None
    masks: Any = None
    first: Any = None
    step_ids: Any = _IdsFromJax()
    alive: Any = None
    lengths: dict[str, Any] | None = None
    _attrs: dict[str, Any] | RowAttrs | None = None
    _partitions: NDArray[Any] | None = None  # Where the ids do not tell them.
    _leaves: dict[str, Any] | None = None  # Of one that JAX has put together; they may be anything.

    def __init__(
        self,
        fields: dict[str, Any],
        ids: NDArray[np.int64],
        names: Sequence[int | str] = (0,),
        probabilities: Any = 1.0,
        weights: Any = None,
        ragged: Ragged | None = None,
        attributes: dict[str, Any] | None = None,
    ) -> None:
        """Buffers make batches; the arguments are not public."""
        self._fields = fields
        self.ids = ids
        self._names = names
        self._probabilities = probabilities
        self._weights = weights
        self._ragged = ragged
        if attributes:
            for name in attributes:
                setattr(self, name, attributes[name])

    def __getitem__(self, name: str) -> Any:
        try:
            return self._fields[name]
        except KeyError:
            flat = dict(flattened(self._fields))
            if name in flat:
                return flat[name]
            raise KeyError(f"the batch has no field {name!r}; it has {list(self._fields)}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        """The number of fields, as for any mapping. `len(batch.ids)` is the number of rows."""
        return len(self._fields)

    def __repr__(self) -> str:
        described = (
            f"{name}: list" if isinstance(value, list) else f"{name}: {value.dtype}{list(value.shape)}"
            for name, value in flattened(self._fields)
            if isinstance(value, list) or hasattr(value, "dtype")
        )
        return f"<Batch of {math.prod(np.shape(_as_leaf(self, 'ids')))} rows: {', '.join(described)}>"

    # Most training loops never read these, so they are made on first use.

    @property
    def partitions(self) -> NDArray[Any]:
        """Each row's partition: int64 if all the buffer's are named by ints, or else objects."""
        if self._partitions is not None:
            return self._partitions
        if len(self._names) == 1:  # The ids may be on a device.
            return _as_array(self._names).take(np.zeros(_as_leaf(self, "ids").shape, np.intp))
        if self._leaves is not None:  # JAX may have cut the ids to 32 bits.
            return np.asarray(_as_array(self._names).take(self._leaves["partition_indexes"]))
        return np.asarray(_as_array(self._names).take(self.ids >> ROW_BITS))

    @property
    def weights(self) -> Any:
        """Importance weights, as float32 `[batch]`. Multiply each row's loss by its weight.

        They are all 1, unless the sampler or the call has a `beta`. Then, for a row that had the chance P
        among N valid starts:

            weight = (N * P) ** -beta / (the largest of these in the batch)

        Under `partition=` or `mix=`, N and P are those within the row's partition, so the weights never undo
        the mix. In a `Mixture`, P and beta are those of the sampler that drew the row.
        """
        if self._weights is None and self._leaves is None:
            self._weights = np.ones(self.ids.shape, np.float32)
        return self._weights

    @property
    def probabilities(self) -> Any:
        """Each row's chance per draw, as float64 `[batch]`. With `replace=False`, that of the first draw."""
        if isinstance(self._probabilities, float) and self._leaves is None:
            self._probabilities = np.full(self.ids.shape, self._probabilities)
        return self._probabilities

    @property
    def attrs(self) -> dict[str, Any]:
        """By name, the attrs of each row's episode. Where some lack one, floats are NaN and others None."""
        if isinstance(self._attrs, RowAttrs):
            self._attrs = self._attrs.columns()
        return self._attrs or {}

    @attrs.setter
    def attrs(self, attrs: dict[str, Any] | RowAttrs) -> None:
        self._attrs = attrs

    def padded(self, value: Any = 0, side: Literal["left", "right"] = "right") -> "Batch":
        """Makes a batch whose ragged fields are arrays, with their true lengths in `lengths`.

        Where several axes of a field vary, its lengths have a last axis with an entry for each.

        Args:
            value: What to pad with. It may be a dict by flat name, and fields that it leaves out get 0.
            side: Whether the padding goes on the `"right"` or on the `"left"`.

        Examples:
            >>> buf = rdb.Buffer(100, fields={"tokens": rdb.Field(shape=(None,))})
            >>> ids = buf.extend(tokens=[[7], [8, 9]])
            >>> batch = buf.get(ids).padded(-1)
            >>> batch["tokens"].tolist(), batch.lengths["tokens"].tolist()
            ([[7, -1], [8, 9]], [1, 2])
        """
        if not isinstance(side, str) or side not in ("left", "right"):
            raise ValueError(f'side is "left" or "right", not {side!r}')
        if isinstance(value, Mapping) and (unknown := value.keys() - (self._ragged or {}).keys()):
            raise ValueError(f"{unknown.pop()!r} is not one of the ragged fields, {list(self._ragged or ())}")
        lengths = dict(self.lengths or {})
        lead = self.ids.shape if self.step_ids is None else self.step_ids.shape

        def pad(name: str, items: Any) -> Any:
            if not self._ragged or name not in self._ragged:
                return items
            shape, dtype = self._ragged[name]
            fill = conform(value.get(name, 0) if isinstance(value, Mapping) else value, name, (), dtype)
            items, lengths[name] = _padded(items, lead, shape, fill, side == "left")
            return items

        batch = with_fields(self, _mapped(self._fields, pad), None)
        batch.lengths = lengths
        for name, dtype in _BY_AGENT.items():
            if isinstance(items := getattr(self, name), list):
                fill = np.zeros((), _dtype_of(items, dtype))
                setattr(batch, name, _padded(items, lead, (None,), fill, side == "left")[0])
        return batch

    def torch(self, device: Any = None) -> "Batch":
        """The same batch as torch tensors on `device`, by default the CPU. Ids stay NumPy arrays.

        On the CPU, the tensors share the arrays' memory. On `"mps"`, which has no float64, such arrays become
        float32.
        """
        return converted(self, lambda array: _tensors.to_torch(array, device))

    def jax(self) -> "Batch":
        """The same batch as JAX arrays. Ids stay NumPy arrays. A batch is a pytree, so `jax.jit` takes it."""
        batch = converted(self, _tensors.to_jax)
        register_with_jax()
        return batch


class Parts(NamedTuple):
    """A batch taken apart, for the code that sends, joins or finishes batches."""

    fields: dict[str, Any]
    ids: NDArray[np.int64]
    partitions: tuple[int | str, ...] | NDArray[Any]  # The names by index, or each row's.
    probabilities: Any
    weights: Any
    ragged: Ragged | None
    attributes: dict[str, Any]

    @classmethod
    def of(cls, batch: Batch) -> "Parts":
        """Attrs that have not been used yet stay a `RowAttrs`."""
        attributes = {
            name: value
            for name in VIEW_ATTRIBUTES
            if (value := batch._attrs if name == "attrs" else getattr(batch, name)) is not None
        }
        partitions = tuple(batch._names) if batch._partitions is None else batch._partitions
        return cls(
            batch._fields,
            batch.ids,
            partitions,
            batch._probabilities,
            batch._weights,
            batch._ragged,
            attributes,
        )

    def with_view(self, fields: dict[str, Any], ragged: Ragged | None, attributes: dict[str, Any]) -> Batch:
        """What a view has made of these rows. Their attrs stay."""
        kept = {"attrs": self.attributes["attrs"]} if "attrs" in self.attributes else {}
        return self._replace(fields=fields, ragged=ragged, attributes=kept | attributes).batch()

    def batch(self) -> Batch:
        batch = Batch(
            self.fields, self.ids, (), self.probabilities, self.weights, self.ragged, self.attributes
        )
        if isinstance(self.partitions, tuple):
            batch._names = self.partitions
        else:
            batch._partitions = self.partitions
        return batch


_is_pytree = False


def register_with_jax() -> None:
    """Makes `Batch` a pytree, if the program has imported JAX."""
    global _is_pytree
    register = getattr(sys.modules.get("jax.tree_util"), "register_pytree_with_keys", None)
    if register is not None and not _is_pytree:
        _is_pytree = True
        register(Batch, _to_pytree, _from_pytree)


def _to_pytree(batch: Batch) -> tuple[list[tuple[Any, Any]], Any]:
    """Attrs that are not numbers are left out: JAX refuses them as leaves, and would compile for each."""
    leaves = {name: _as_leaf(batch, name) for name in ("ids", "probabilities", "weights", *VIEW_ATTRIBUTES)}
    leaves["high_bits"] = _high_bits(batch) if batch._leaves is None else batch._leaves["high_bits"]
    leaves["attrs"] = {name: own for name, own in batch.attrs.items() if not _holds_objects(own)}
    names = tuple(batch._names)
    if batch._leaves is not None:
        leaves["partition_indexes"] = batch._leaves["partition_indexes"]
    elif batch._partitions is not None:
        own = batch._partitions.ravel().tolist()
        names = tuple(sorted(set(own), key=repr))
        leaves["partition_indexes"] = np.fromiter(map(names.index, own), np.intp).reshape(batch.ids.shape)
    else:
        leaves["partition_indexes"] = batch.ids >> ROW_BITS if len(names) > 1 else None
    keys = sys.modules["jax.tree_util"]
    fields = [(keys.DictKey(name), batch._fields[name]) for name in sorted(batch._fields)]
    constant = tuple(sorted(batch._fields)), tuple(leaves), names, tuple((batch._ragged or {}).items())
    return fields + [(keys.GetAttrKey(name), leaf) for name, leaf in leaves.items()], constant


def _as_leaf(batch: Batch, name: str) -> Any:
    if batch._leaves is not None and name in _IDS:
        return vars(batch).get(name, batch._leaves[name])
    return getattr(batch, name)


def _high_bits(batch: Batch) -> dict[str, Any]:
    """Of ids that may need more than 32, which JAX would drop without a word."""
    found = {name: ids for name in _IDS if isinstance(ids := getattr(batch, name), np.ndarray)}
    has_several = len(batch._names) > 1 or batch._partitions is not None
    if has_several or any(ids.max(initial=0) >= 2**31 for ids in found.values()):
        return {name: (ids >> 32).astype(np.int32) for name, ids in found.items()}
    return {}


def _holds_objects(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.hasobject


def _from_pytree(constant: Any, children: Iterable[Any]) -> Batch:
    (field_names, leaf_names, names, ragged), values = constant, list(children)
    leaves = dict(zip(leaf_names, values[len(field_names) :], strict=True))
    batch = Batch(
        dict(zip(field_names, values, strict=False)), leaves["ids"], names, leaves["probabilities"],
        leaves["weights"], dict(ragged) or None, {name: leaves[name] for name in VIEW_ATTRIBUTES},
    )  # fmt: skip
    batch._leaves = leaves
    for name in _IDS:
        delattr(batch, name)  # `_IdsFromJax` has them.
    return batch


def set_chances(batch: Batch, probabilities: Any, weights: Any) -> None:
    batch._probabilities, batch._weights = probabilities, weights


def with_fields(batch: Batch, fields: dict[str, Any], ragged: Ragged | None) -> Batch:
    batch = copy.copy(batch)
    batch._fields, batch._ragged = fields, ragged
    return batch


def converted(batch: Batch, convert: Callable[[Any], Any]) -> Batch:
    """With every array converted, but for the ids."""

    def each(value: Any) -> Any:
        return [each(item) for item in value] if isinstance(value, list) else convert(value)

    def field(name: str, value: Any) -> Any:
        return each(value) if isinstance(value, np.ndarray) or name in (batch._ragged or ()) else value

    def attribute(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: attribute(child) for name, child in value.items()}
        if isinstance(value, list):
            return [attribute(item) for item in value]
        return convert(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value

    result = with_fields(batch, _mapped(batch._fields, field), batch._ragged)
    set_chances(result, attribute(batch.probabilities), attribute(batch.weights))
    for name in VIEW_ATTRIBUTES:
        if name != "step_ids" and getattr(batch, name) is not None:
            setattr(result, name, attribute(getattr(batch, name)))
    return result


def nested(items: list[Any], lead: tuple[int, ...]) -> Any:
    """A ragged or object field's flat values, as lists of this shape."""
    if len(lead) == 1:
        return items
    return np.fromiter(items, object, len(items)).reshape(lead).tolist()


def flattened(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}/")


def _mapped(fields: dict[str, Any], change: Callable[[str, Any], Any], prefix: str = "") -> dict[str, Any]:
    return {
        key: _mapped(value, change, f"{prefix}{key}/")
        if isinstance(value, dict)
        else change(f"{prefix}{key}", value)
        for key, value in fields.items()
    }


def _dtype_of(items: Any, if_empty: Any) -> Any:
    while isinstance(items, list) and items:
        items = items[0]
    return getattr(items, "dtype", if_empty)


def _padded(
    values: Any, lead: tuple[int, ...], shape: tuple[int | None, ...], fill: NDArray[Any], on_left: bool
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    items = [values]
    for _ in lead:
        items = [item for group in items for item in group]
    if items and isinstance(items[0], list):  # With `Offsets`, a field has an axis of its own.
        lead, items = (*lead, len(items[0])), [item for group in items for item in group]
    shapes = np.array([item.shape for item in items], np.int64).reshape(len(items), len(shape))
    longest = [int(shapes[:, axis].max(initial=0)) if n is None else n for axis, n in enumerate(shape)]
    padded = np.full((len(items), *longest), fill)
    for row, item in zip(padded, items, strict=True):
        starts = np.subtract(longest, item.shape) if on_left else [0] * item.ndim
        row[tuple(slice(start, start + n) for start, n in zip(starts, item.shape, strict=True))] = item
    varying = [axis for axis, n in enumerate(shape) if n is None]
    lengths = shapes[:, varying].reshape(lead if len(varying) == 1 else (*lead, len(varying)))
    return padded.reshape(*lead, *longest), lengths

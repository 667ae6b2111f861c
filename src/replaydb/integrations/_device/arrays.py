"""What the ring asks of an array library, where torch and JAX spell it differently."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

Array: TypeAlias = Any
Scalar: TypeAlias = Any  # An array with no axes, or a Python number where reading one costs nothing.
Span: TypeAlias = Any  # Consecutive rows, in whatever form the library copies fastest.


class Basics(Protocol):
    """A call that changes an array returns the result: torch's is the same tensor, and JAX's a new array.

    Attributes:
        xp: The module, for the functions that both spell alike.
    """

    @property
    def xp(self) -> Any: ...

    def arange(self, start: int, stop: int) -> Array: ...
    def full(self, shape: tuple[int, ...], value: Scalar, dtype: str) -> Array: ...
    def cast(self, array: Array, dtype: str) -> Array: ...
    @property
    def boolean(self) -> Any: ...
    def scalars(self, array: Array) -> Sequence[Scalar]: ...
    def set_scalars(self, array: Array, values: Sequence[Scalar]) -> Array: ...
    def assign(self, array: Array, values: Array) -> Array: ...
    def span(self, start: Scalar, length: int) -> Span: ...
    def zeroed(self, array: Array, mask: Array) -> Array: ...
    def read(self, array: Array, span: Span) -> Array: ...

    def write(self, array: Array, span: Span, values: Array, start: int | None = None) -> Array:
        """With a `start`, each value goes flat into its row, from that column on."""

    def as_ids(self, numbers: Array) -> Array:
        """Rows' numbers, without what lies beyond `id_mask`."""

    def differ(self, these: Array, those: Array) -> Array:
        """For each row, whether any byte does."""

    def power(self, array: Array, exponent: float) -> Array:
        """The same bits for the same float32, wherever it stands in an array."""


class Arrays(Basics, Protocol):
    """What views and priorities need besides.

    Attributes:
        index: The name of the dtype of ids and slots.
        id_mask: Its largest value. Ids go on from 0 after it.
    """

    @property
    def index(self) -> str: ...
    @property
    def id_mask(self) -> int: ...

    def take(self, array: Array, slots: Array) -> Array:
        """Along the first axis, at slots of any shape that are all within it."""

    def where(self, mask: Array, these: Array, those: Array) -> Array:
        """For fields' values, of any one dtype."""

    def put(self, array: Array, slots: Array, values: Array) -> Array:
        """A repeated slot gets any of its values."""

    def put_least(self, array: Array, slots: Array, values: Array) -> Array:
        """Each slot gets the least of its values, and of what it held."""

    def choose(self, masses: Array, rows: Array, fractions: Array) -> Array:
        """In each of these rows of `masses`, the column in which that fraction of its sum falls.

        That column's mass is above 0, unless the row's sum is 0.
        """


class Random(Protocol):
    def integers(self, count: int, bound: Scalar) -> Array: ...
    def fractions(self, rows: int, count: int) -> Array: ...

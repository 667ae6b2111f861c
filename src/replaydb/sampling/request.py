"""The arguments of `sample`, checked once for every kind of buffer."""

from collections.abc import Callable, Mapping
from typing import Any

from replaydb._engine.source import Shares
from replaydb._kernels.table.streams import plain_name
from replaydb._values import as_count, as_flag, as_real, as_shares
from replaydb.sampling.samplers.sampler import Sampler, checked_sampler
from replaydb.sampling.views.combining import Shape
from replaydb.sampling.views.view import View

_ONE_POOL, _EQUAL_SHARES = Shares(), Shares(equally=True)


class Request:
    __slots__ = ("beta", "replace", "sampler", "shape", "shares", "size")

    def __init__(
        self, batch_size: Any, replace: Any = True, partition: Any = None, mix: Any = None, view: Any = None,
        agent: Any = None, fields: Any = None, beta: Any = None, sampler: Any = None, resize: Any = None,
    ) -> None:  # fmt: skip
        self.size = as_count(batch_size, "batch_size")
        self.replace = replace is True or as_flag(replace, "replace")
        self.shape = Shape(view, fields, agent, resize)
        self.shares = _ONE_POOL if partition is None and mix is None else _checked_shares(partition, mix)
        self.beta = None if beta is None else as_real(beta, "beta")
        self.sampler: Sampler | None = None if sampler is None else checked_sampler(sampler)


def schedules_in(options: Mapping[str, Any]) -> dict[str, Callable[[int], Any]]:
    """Those of a loader's options that are functions of the batch's number."""
    return {
        name: value
        for name, value in options.items()
        if callable(value) and not isinstance(value, View | Sampler | type)
    }


def _checked_shares(partition: Any, mix: Any) -> Shares:
    if mix is None:
        return Shares((plain_name(partition, "partition"),))
    if partition is not None:
        raise ValueError("pass partition= or mix=, not both")
    if isinstance(mix, str) and mix == "equal":
        return _EQUAL_SHARES
    if not isinstance(mix, Mapping):
        raise ValueError(f'mix is "equal" or a dict of shares by partition, not {mix!r}')
    given = {
        plain_name(name, "partition"): as_real(share, f"the share of partition {name!r}")
        for name, share in mix.items()
    }
    if len(given) < len(mix):
        raise ValueError(f"mix names a partition twice: {dict(mix)}")
    shares = as_shares(given, "mix")
    return Shares(tuple(shares), tuple(shares.values()))

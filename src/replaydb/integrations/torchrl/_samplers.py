"""Draws what TorchRL's samplers would, from the buffer's own indexes."""

import json
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data.replay_buffers import (
    PrioritizedSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
)

import replaydb as rdb
from replaydb.integrations.torchrl._storage import BufferStorage, Ids

ROW_ID = "row_id"

Sample = tuple[TensorDict, dict[Any, torch.Tensor]]

_VIEWS = (rdb.NStep, rdb.Window, rdb.Episodes, rdb.Hindsight)


def _refuse_slots(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "This sampler works only through its replay buffer's sample and update_priority, and so not in a "
        "ReplayBufferEnsemble."
    )


class ViewSampler(RandomSampler):  # type: ignore[misc]
    """Evenly among the valid starts of some views."""

    sample = _refuse_slots

    def __init__(self, views: list[rdb.View]) -> None:
        self.views = views

    def _sampleable_count(self, storage: BufferStorage, batch_size: int) -> int:
        return storage.buffer.count(self.views)

    def draw(self, storage: BufferStorage, batch_size: int) -> Sample:
        return _as_sample(storage, storage.buffer.sample(batch_size, view=self.views, sampler=rdb.Uniform()))


class PrioritySampler(PrioritizedSampler):  # type: ignore[misc]
    """The stock sampler's settings, which its schedulers change, without its trees."""

    sample = update_priority = _refuse_slots
    _sampleable_count = ViewSampler._sampleable_count

    def __init__(
        self, alpha: float, beta: float, eps: float, reduction: str, max_within_buffer: bool = False
    ) -> None:
        """Leaves out the stock constructor, which needs TorchRL's compiled extension."""
        if reduction not in ("max", "min", "mean", "median", "sum"):
            raise ValueError(f'reduction is "max", "min", "mean", "median" or "sum", not {reduction!r}.')
        self._alpha, self._beta, self._eps, self.reduction = alpha, beta, eps, reduction
        self._max_priority_within_buffer = max_within_buffer
        self.views: list[rdb.View] = []
        self._init()

    def _init(self) -> None:
        self._highest: float | None = None  # Of all that were ever given.
        self._lowest: tuple[float, int] | None = None  # Of those now held, and its row.
        self._seen_until = 0

    def _retransform_priority_trees(self, old_alpha: float, new_alpha: float) -> None:
        """The buffer keeps priorities as they were given."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rng": None}

    @property
    def rule(self) -> rdb.Prioritized:
        return rdb.Prioritized(self.alpha, self.beta, self._eps)

    def for_new_rows(self, storage: BufferStorage) -> float | None:
        """None leaves it to the buffer, which gives the highest that it holds."""
        if self._max_priority_within_buffer or not storage.is_owner:
            return None
        if self._highest is None:
            self._highest = float(storage.buffer.priorities(storage.buffer.ids()).max(initial=1))
        return self._highest

    def note(self, storage: BufferStorage, priorities: Any, ids: Ids | None = None) -> None:
        """These priorities have been given: to these live rows, or to new ones."""
        if (highest := self.for_new_rows(storage)) is not None:
            self._highest = float(np.max(priorities, initial=highest))
        if ids is not None:
            self._look_at(storage.buffer, ids)

    def _look_at(self, buffer: rdb.Buffer, ids: Ids) -> None:
        if self._lowest is not None and len(ids):
            priorities = buffer.priorities(ids := ids[::-1])  # Of equals the newest, which stays longest.
            if priorities[at := priorities.argmin()] <= self._lowest[0]:
                self._lowest = float(priorities[at]), int(ids[at])

    def _lowest_priority(self, storage: BufferStorage, drawn: Ids) -> float:
        """TorchRL's weights are relative to it. Every row is visited only if its row has changed or gone."""
        buffer, end = storage.buffer, storage.end
        try:
            is_held = self._lowest is not None and buffer.priorities([self._lowest[1]])[0] == self._lowest[0]
            if is_held:
                self._look_at(buffer, np.append(drawn, np.arange(self._seen_until, end, dtype=np.int64)))
        except KeyError:
            is_held = False
        if not is_held:
            self._lowest = np.inf, -1
            self._look_at(buffer, buffer.ids())
        self._seen_until = end
        assert self._lowest is not None
        return self._lowest[0]

    def draw(self, storage: BufferStorage, batch_size: int) -> Sample:
        rule = self.rule
        batch = storage.buffer.sample(batch_size, view=self.views, sampler=rule)
        lowest = self._lowest_priority(storage, batch.ids) + rule.eps
        if lowest <= 0:
            raise RuntimeError("A row has priority 0, so importance weights need an eps above 0.")
        weights = ((storage.buffer.priorities(batch.ids) + rule.eps) / lowest) ** (-rule.alpha * rule.beta)
        data, info = _as_sample(storage, batch)
        return data, info | {
            "priority_weight": torch.from_numpy(weights.astype(np.float32)),
            ROW_ID: torch.from_numpy(batch.ids),
        }

    def state_dict(self) -> dict[str, Any]:
        numbers = {"_alpha": self.alpha, "_beta": self.beta, "_eps": self._eps, "_highest": self._highest}
        return {name: None if number is None else float(number) for name, number in numbers.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._init()
        for name, number in state_dict.items():
            setattr(self, name, number)

    def dumps(self, path: Path) -> None:
        path.with_suffix(".json").write_text(json.dumps(self.state_dict()))

    def loads(self, path: Path) -> None:
        saved = path.with_suffix(".json")  # A buffer without priorities wrote none.
        self.load_state_dict(json.loads(saved.read_text()) if saved.exists() else {})


def _as_sample(storage: BufferStorage, batch: rdb.Batch) -> Sample:
    """With a view's results under the keys of TorchRL's `MultiStep` and `SliceSampler`."""
    data = storage.tensordict(batch, batch.ids if batch.step_ids is None else batch.step_ids)
    if batch.steps is not None:
        data["steps_to_next_obs"] = torch.from_numpy(batch.steps)
    if batch.mask is not None:
        data["collector", "mask"] = torch.from_numpy(batch.mask)
        data.names = [None, "time"]
    return data, {"index": data["index"]}


def _slice_window(sampler: SliceSampler, batch_size: int) -> tuple[rdb.Window, int]:
    length, count = sampler._adjusted_batch_size(batch_size)
    return rdb.Window(length), count


def has_slices(sampler: SliceSampler, storage: BufferStorage, batch_size: int) -> bool:
    return storage.buffer.count(_slice_window(sampler, batch_size)[0]) > 0


def draw_slices(sampler: SliceSampler, storage: BufferStorage, batch_size: int) -> Sample:
    """An episode evenly, and then a start in it. The sampler itself flags each slice's ends."""
    window, count = _slice_window(sampler, batch_size)
    ids = storage.buffer.sample(count, view=window, sampler=rdb.ByEpisode(), fields=[]).step_ids
    assert ids is not None
    data = storage.tensordict(storage.buffer.get(ids.ravel()), ids.ravel())
    flags = [key for key in data.keys(True, True) if getattr(data.get(key), "dtype", None) == torch.bool]
    (positions,), info = sampler._finalize_index(
        index=torch.arange(ids.size, device=data.device)[:, None],
        num_slices=count,
        seq_length=window.length,
        target_seq_length=None,
        mask_flat=None,
        storage=data.select(*flags),
    )
    data = sampler._set_sample_names(data.reshape(positions.shape))
    data["index"] = data["index"].unsqueeze(-1)  # The stock one has an entry for each axis of its storage.
    return data, info | {"index": data["index"]}


def sampler_for(stock: Any, view: Any) -> Any:
    """What stands for the sampler that the user gave. One that needs only the number of rows stays."""
    views = [] if view is None else list(view) if isinstance(view, list | tuple) else [view]
    if others := [each for each in views if not isinstance(each, _VIEWS)]:
        raise TypeError(
            f"view takes NStep, Window, Episodes and Hindsight, not {others[0]!r}. For that, sample .buffer."
        )
    kind = RandomSampler if stock is None else type(stock)
    if kind in (PrioritizedSampler, PrioritySampler):
        within = stock._max_priority_within_buffer
        sampler = PrioritySampler(stock.alpha, stock.beta, stock._eps, stock.reduction, within)
        sampler.views = views
        return sampler
    if kind is RandomSampler:
        return ViewSampler(views) if views else stock
    if kind not in (SliceSampler, SamplerWithoutReplacement):
        raise NotImplementedError(
            "sampler takes TorchRL's RandomSampler, PrioritizedSampler, SliceSampler and "
            f"SamplerWithoutReplacement, not {kind.__name__}. For other draws, sample .buffer."
        )
    if views:
        raise ValueError(f"A view cannot be combined with {kind.__name__}. For sequences, use a Window.")
    if kind is SliceSampler:
        _check_slices(stock)
    return stock


def _check_slices(sampler: SliceSampler) -> None:
    unsupported = {
        "strict_length=False": not sampler.strict_length,
        "span": any(sampler.span),
        "fragmented": sampler.fragmented,
        "ends or trajectories": "static-stop-and-length" in sampler._cache,
        "end_keys": sampler.end_keys is not None,
        "another end_key": sampler.end_key not in (None, ("next", "done")),
    }
    if given := [option for option, is_given in unsupported.items() if is_given]:
        raise NotImplementedError(
            f"A SliceSampler with {given[0]} is not supported. view=replaydb.Window(length, pad=True) gives "
            "padded slices."
        )

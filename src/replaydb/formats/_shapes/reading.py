"""Reads a `Dataset` as blocks, with episodes marked, next observations and attrs."""

import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from replaydb._names import DOUBTFUL_NAMES
from replaydb._roles import ENDING_ROLES
from replaydb.formats._columns import FLAGS, leaves, nest, step_endings, strict_roles
from replaydb.formats._images import encoding_of
from replaydb.formats._shapes.common import AT_END, peeked
from replaydb.formats._shapes.dataset import Attrs, Dataset
from replaydb.formats._shapes.extras import Extras
from replaydb.formats._shapes.options import Options, listed
from replaydb.formats._shapes.survey import HIDDEN, Fit, Loaded, Survey, as_flags
from replaydb.formats._shapes.untangling import Untangler
from replaydb.formats._source import Block, FormatError, Source, warn
from replaydb.formats._steps import Steps, add_next_observations, mark_episodes, selected, without_reset_rows
from replaydb.formats._table import GAP_COLUMN, OWN, PARTITION_COLUMN, PARTITION_NAMES
from replaydb.formats._table_attrs import EPISODE_COLUMN, attrs_by_run
from replaydb.formats._trees.array import plain
from replaydb.schema import PRESENCE, Field, is_object

_WITH_THE_ACTION = ("logprob", "log_prob", "logp")


def read_dataset(dataset: Dataset, options: Options, may_untangle: bool = False) -> Source:
    """Carries out `rename`, `exclude`, `skip_bad`, `roles`, `max_episode_steps` and `add_next`."""
    source, first = peeked(_Reader(dataset, options, may_untangle).source())
    fields = {
        n: own for n, own in source.fields.items() if not (is_object(own) and encoding_of(first.get(n)))
    }
    return dataclasses.replace(source, fields=fields)


class _Reader:
    def __init__(self, dataset: Dataset, options: Options, may_untangle: bool) -> None:
        self._may_untangle = (may_untangle or dataset.may_take_turns) and not options.max_episode_steps
        self._dataset, self._options = dataset, options
        self._survey = survey = Survey(dataset, options)
        self._notes = list(dataset.notes())
        self._dropped: Counter[str] = Counter()
        self._extras = Extras(dataset.meta, survey.columns, dataset.of_many_files)
        names = list(survey.columns)
        self._declared = survey.declared(names)
        found = survey.roles_of(names, self._declared)
        strict = strict_roles(found, self._declared)
        self._flags = leaves(names, *(strict.get(role) for role in FLAGS))
        self._scalars = self._flags + leaves(names, strict.get("reward"))
        self._roles = roles = {role: name for role, name in found.items() if role not in survey.false_flags}
        if "/" in roles.get("next_obs", "") and not self._are_alike(roles.get("obs"), roles["next_obs"]):
            del roles["next_obs"]
        self._at_end = {
            role: self._end_only_at_the_end(role) for role in sorted(survey.early_flags & set(roles))
        }
        self._doubt_exclusions()
        self._with_next = self._names_with_next(names)
        self._observed = leaves(names, roles.get("obs"), *(survey.observations or ()))
        if options.add_next and not self._observed:
            where = survey.parts[0].name
            raise FormatError(f"{where} has no observations to take the next ones from. Leave out add_next.")
        has_next = "next_obs" in roles or any(
            name in self._with_next or f"next_{name}" in names for name in self._observed
        )
        self._derives = options.add_next and not has_next
        self._tells_limits = has_next or bool(roles.keys() & {"truncated", "done", "first", "episode"})
        if "obs" in roles and "next_obs" not in roles and (self._derives or has_next):
            roles["next_obs"] = "next_" + roles["obs"]
        if (options.max_episode_steps or self._derives) and "truncated" not in roles:
            roles["truncated"] = "truncated" if roles.get("terminated") == "terminated" else "timeouts"

    def _doubt_exclusions(self) -> None:
        excluded, roles = self._survey.roles_excluded(), self._roles
        lost = [excluded[role] for role in (*ENDING_ROLES, "first", "episode") if role in excluded]
        if not lost:
            return
        tells_how = roles.keys() & set(ENDING_ROLES) - {"done"}
        if "done" in roles and not tells_how and excluded.keys() & set(ENDING_ROLES):
            warn(
                f"Without {listed(map(repr, lost))}, every ending counts as a termination, a time limit too."
            )
        elif not (self._survey.has_ends or roles.keys() & {"done", "first", "episode", "next_obs"}):
            warn(f"Without {listed(map(repr, lost))}, some episodes may be joined to those after them.")

    def _are_alike(self, *heads: str | None) -> bool:
        columns = self._survey.columns
        first, second = ([(columns[n].shape, columns[n].declared) for n in leaves(columns, h)] for h in heads)
        return first == second

    def _end_only_at_the_end(self, role: str) -> str:
        """The file's flag stays as it is, and a copy that is raised only on last rows takes its role."""
        name = self._roles[role]
        self._roles[role] = self._declared[role] = name + AT_END
        self._notes.append(
            f"{name} is also raised in mid-episode, so a copy with its value on each last row takes its role"
        )
        return name

    def _names_with_next(self, names: list[str]) -> list[str]:
        if not self._dataset.reset_row:
            return [name for name in names if self._survey.columns[name].fit == Fit.FINAL]
        roles = self._roles
        unmoved = leaves(names, *(roles.get(role) for role in ("first", "episode", "action")))
        others = [name for name in names if name not in (*self._led_to(names), *unmoved)]
        if twice := [name for name in others if f"next_{name}" in names]:
            raise FormatError(f"The source has 'next_{twice[0]}' already. Leave out reset_row.")
        return [name for name in others if not name.startswith(HIDDEN)]

    def _led_to(self, names: Iterable[str]) -> list[str]:
        """With reset rows: the names whose values lie with the observation that their step led to."""
        heads = [self._roles.get(role) for role in ("reward", *ENDING_ROLES)]
        if self._dataset.reset_row != "action_follows":
            heads += [self._roles.get("action"), *_WITH_THE_ACTION]
        return leaves(names, *heads, *self._at_end.values(), *DOUBTFUL_NAMES)

    def source(self) -> Source:
        dataset, columns = self._dataset, self._survey.columns
        fields = {
            name: column.declared or Field(dtype=object)
            for name, column in columns.items()
            if column.declared or column.dtype.kind == "O"
        }
        fields |= {
            name: own for name, own in self._options.chosen(dataset.fields).items() if leaves(columns, name)
        }
        followed = [*self._with_next, *(self._observed if self._derives else ())]
        fields |= {f"next_{name}": own for name, own in fields.items() if leaves(followed, name)}
        marker = self._roles.get("first") or self._roles.get("episode") or Dataset.ended_by
        return Source(
            self._blocks(),
            rows=dataset.rows if dataset.alike else self._survey.rows,
            capacity=dataset.capacity,
            fields=fields,
            meta=self._extras.meta,
            roles=self._declared,
            named=self._roles,
            observations=self._survey.observations,
            notes=self._notes,
            ended_by=dataset.ended_by if dataset.ended_by != Dataset.ended_by else marker,
            is_inferred=True,
        )

    def _blocks(self) -> Iterator[Block]:
        survey = self._survey
        for part in survey.parts:
            loaded = None
            with survey.skipping_if_bad(part):
                found = survey.load(part)
                if self._dataset.alike and found.count:
                    survey.check_fits(part.name, found.columns)
                    survey.check_values(found)
                loaded, attrs = found, self._extras.attrs_of(found)
            if loaded is not None and loaded.count:
                with survey.pointing_to_skip_bad():
                    yield from self._run_blocks(loaded, attrs)
        if dropped := self._dropped["last rows"]:
            warn(
                f"{dropped:,} rows were left out: each ends an episode unterminated, and has no next "
                "observation."
            )

    def _run_blocks(self, loaded: Loaded, attrs: Mapping[int, Attrs]) -> Iterator[Block]:
        run = loaded.run
        steps = self._steps(loaded, bool(attrs))
        first = next(steps)
        untangler = Untangler(self._roles)
        is_tangled = (
            self._may_untangle
            and not leaves(first.rows, OWN[:-1], PRESENCE)
            and GAP_COLUMN not in loaded.arrays
        )
        is_tangled = is_tangled and untangler.is_needed_for(first)
        steps = itertools.chain(iter([first]), steps)
        del first
        if is_tangled:
            yield from _untangled(loaded, steps, untangler, attrs)
            return
        streams = [self._episodes(own) for own in _dealt(steps, run.num_envs or 1)]
        partitions: dict[Any, None] = {}
        while any(turn := [next(own, None) for own in streams]):
            for env, own in enumerate(turn):
                if own and own.count:
                    self._doubt_time_limits(loaded, own)
                    yield (block := _block(loaded, own, run.stream + env, attrs))
                    partitions |= dict.fromkeys(
                        block.partition if PARTITION_COLUMN in own.rows else [run.partition]
                    )
        if loaded.ends is not None or self._dataset.of_many_files:
            for name, env in itertools.product(partitions, range(len(streams))):
                yield Block({}, 0, name, run.stream + env, ends_episode=True)

    def _doubt_time_limits(self, loaded: Loaded, steps: Steps) -> None:
        """Once. Where no flag is ever raised, the summary has a warning of its own."""
        is_known = self._tells_limits or self._options.max_episode_steps or GAP_COLUMN in loaded.arrays
        if is_known or "terminated" not in self._roles or loaded.ends is not None:
            return
        if self._dataset.of_many_files or step_endings(steps.rows, self._roles, steps.count)[0].any():
            self._tells_limits = True
            by_file = " If each file is one episode, pass episodes=True." * self._dataset.of_many_files
            warn(
                f"{loaded.name} has no timeouts and no next observations, so an episode that reached a time "
                "limit is joined to the one after it. If the environment has a limit, pass max_episode_steps "
                f"(--max-episode-steps).{by_file}"
            )

    def _episodes(self, steps: Iterator[Steps]) -> Iterator[Steps]:
        """One stream's steps."""
        roles = self._roles
        if self._dataset.reset_row:
            led_to = self._led_to([*self._survey.columns, *(roles[role] for role in self._at_end)])
            steps = without_reset_rows(mark_episodes(steps, roles, None), led_to, self._with_next)
        steps = mark_episodes(steps, roles, self._options.max_episode_steps)
        return add_next_observations(steps, roles, self._observed, self._dropped) if self._derives else steps

    def _steps(self, loaded: Loaded, numbered: bool) -> Iterator[Steps]:
        ends, envs = loaded.ends, loaded.run.num_envs or 1
        for start, stop in loaded.spans():
            n, positions = stop - start, np.arange(start, stop, dtype=np.int64)
            episodes = None if ends is None else np.searchsorted(ends, positions, "right")
            rows = {}
            for name, column in self._survey.columns.items():
                if column.fit == Fit.STEP:
                    rows[name] = self._read(loaded, name, start, stop)
                    continue
                now = positions if episodes is None else positions + episodes
                values = self._read(loaded, name, int(now[0]), int(now[-1]) + envs + 1)
                rows[name], rows[f"next_{name}"] = (selected(values, now - now[0] + k) for k in (0, envs))
            for name in self._scalars:
                if isinstance(rows[name], np.ndarray) and rows[name].shape[1:] == (1,):
                    rows[name] = rows[name][:, 0]
            for name in self._flags:
                rows[name] = as_flags(loaded.name, name, rows[name], start)
            for role, name in self._at_end.items():
                rows[name + AT_END] = np.array(rows[name])
                if ends is not None:
                    rows[name + AT_END][~loaded.last_rows(start, stop)] = role == "continues"
            gaps, begins = np.array(rows.pop(GAP_COLUMN, np.zeros(n)), np.bool_), np.zeros(n, np.bool_)
            if ends is None:
                gaps[: max(envs - start, 0)] = True
                if numbered and EPISODE_COLUMN not in rows:  # The file's own values are every episode's.
                    rows[EPISODE_COLUMN] = np.zeros(n, np.int64)
            else:
                begins = loaded.last_rows(start - 1, stop - 1) | (positions == 0)
                rows |= {EPISODE_COLUMN: episodes} if numbered else {}
            yield Steps(rows, n, gaps, begins)

    def _read(self, loaded: Loaded, name: str, start: int, stop: int) -> Any:
        values, column = plain(loaded.arrays[name].read(start, stop)), self._survey.columns[name]
        if len(values) != stop - start:
            raise FormatError(f"{name!r} in {loaded.name} holds fewer rows than it says.")
        if isinstance(values, list):
            return values
        values = values.astype(column.dtype, copy=False)
        return list(values) if None in column.shape else values


def _dealt(blocks: Iterator[Steps], envs: int) -> list[Iterator[Steps]]:
    """Each environment's own rows. They must be read in turn, or blocks pile up."""
    if envs == 1:
        return [blocks]
    queues: list[deque[Steps]] = [deque() for _ in range(envs)]

    def hand(queue: deque[Steps]) -> Iterator[Steps]:
        while True:
            if not queue:
                if (steps := next(blocks, None)) is None:
                    return
                for env, own in enumerate(queues):
                    own.append(steps.select(np.arange(env, steps.count, envs, dtype=np.int64)))
            yield queue.popleft()

    return list(map(hand, queues))


def _untangled(
    loaded: Loaded, blocks: Iterator[Steps], untangler: Untangler, attrs: Mapping[int, Attrs]
) -> Iterator[Block]:
    """The buffer finds each stream's episodes by itself."""
    for steps in blocks:
        yield dataclasses.replace(_block(loaded, steps, 0, attrs), stream=untangler.streams_of(steps))
    warn(
        f"The rows in {loaded.name} are interleaved: environments take turns. They were sorted into "
        f"{untangler.streams:,} streams, by matching each observation with an earlier next observation. To "
        "keep them in one, pass num_envs=1 (--num-envs)."
    )


def _block(loaded: Loaded, steps: Steps, stream: int, attrs: Mapping[int, Attrs]) -> Block:
    rows, partition = steps.rows, loaded.run.partition
    if PARTITION_COLUMN in rows:
        codes = np.asarray(rows[PARTITION_COLUMN])
        if (
            codes.ndim != 1
            or codes.dtype.kind not in "iu"
            or codes.min() < 0
            or codes.max() >= len(partition)
        ):
            raise FormatError(
                f"{PARTITION_COLUMN!r} in {loaded.name} must hold indices into {PARTITION_NAMES!r}."
            )
        partition = [partition[code] for code in codes.tolist()]
    runs = attrs_by_run(loaded.name, rows[EPISODE_COLUMN], attrs) if attrs and EPISODE_COLUMN in rows else []
    fields = {name: values for name, values in rows.items() if name not in (PARTITION_COLUMN, EPISODE_COLUMN)}
    return Block(nest(fields), steps.count, partition, stream, steps.marks(), runs, origin=loaded.name)

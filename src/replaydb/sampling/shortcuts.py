"""Lets a buffer skip the checks and the pipeline for arguments that it has met before."""

from typing import Any

from replaydb._engine.draws import Draw
from replaydb._engine.reader import Reader
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.recent import Recent
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.views.episodes import Episodes
from replaydb.sampling.views.nstep import NStep
from replaydb.sampling.views.offsets import Offsets
from replaydb.sampling.views.window import Window

_KEPT = 128

# Two values of one of these types that are equal mean the same, and they never change.
_VALUES = frozenset({type(None), str, int, float, Episodes, NStep, Offsets, Window, Recent})


def draw_for(reader: Reader, request: Request, default: Sampler | None) -> Draw | None:
    """If the engine can serve the request by itself. It draws just what the pipeline would."""
    shape, sampler = request.shape, default if request.sampler is None else request.sampler
    if shape.own or shape.hindsight:
        return None
    if sampler is None:
        return reader.stored_draw(shape.plan, request.shares)
    if type(sampler) is Recent and request.replace:
        rule = reader.prepare(shape.plan).even_rule
        return reader.recent_draw(rule, shape.plan, request.shares, sampler._law())
    return None


def key_of(
    replace: Any, partition: Any, mix: Any, view: Any, agent: Any, fields: Any, sampler: Any
) -> object:
    """For a dict of draws; None for arguments that are not plain values."""
    if partition is mix is agent is fields is sampler is None:
        return (replace, view) if type(view) in _VALUES else None
    if fields is None and mix is None:
        types: tuple[type, ...] = (type(partition), type(view), type(agent), type(sampler))
    else:
        names = fields if type(fields) is list or type(fields) is tuple else (fields,)
        shares = (*mix, *mix.values()) if type(mix) is dict else (mix,)
        types = tuple(map(type, (partition, view, agent, sampler, *names, *shares)))
        fields, mix = (type(fields), *names), shares
    return (
        (replace, partition, mix, view, agent, fields, sampler, types) if _VALUES.issuperset(types) else None
    )


def keep(draws: dict[object, Draw], key: object, draw: Draw) -> None:
    if len(draws) == _KEPT:
        draws.clear()
    draws[key] = draw

"""A checked request as data. An *order* is what the owner needs to draw it, with plans in place of views."""

from functools import lru_cache
from typing import Any

from replaydb._engine.plans.plan import EVERY_FIELD, ReadPlan
from replaydb._engine.source import Shares
from replaydb.distributed._processes.records import is_built_in
from replaydb.sampling.request import Request
from replaydb.sampling.views import building
from replaydb.sampling.views.combining import Shape

Order = tuple[Any, ...]

_ONE_POOL = Shares()


def owner_can_draw(request: Request) -> bool:
    return request.sampler is None or is_built_in(request.sampler)


def is_whole(request: Request) -> bool:
    """Whether its order gives the finished batch, since none of the user's code is in it."""
    return owner_can_draw(request) and not (request.shape.own or request.shape.hindsight)


def order_of(request: Request) -> Order:
    """For a request whose sampler is built in. None stands for a default, and costs least to send."""
    shape = request.shape
    plan = building.first_plan(shape)
    return (
        request.size,
        request.replace,
        request.beta,
        request.sampler,
        None if request.shares == _ONE_POOL else request.shares,
        None if plan == EVERY_FIELD else plan,
        building.checked_plan(shape) if shape.own else None,
    )


def request_of(order: Order) -> tuple[Request, ReadPlan]:
    """The request, which reads what comes before `finish`; and the plan that says which rows are valid."""
    size, replace, beta, sampler, shares, plan, checked_plan = order
    request = Request(size, replace, beta=beta, sampler=sampler)
    request.shares = shares or _ONE_POOL
    if plan is not None:
        request.shape = _shape_with(plan)
    return request, checked_plan or request.shape.plan


@lru_cache(64)
def _shape_with(plan: ReadPlan) -> Shape:
    """A new one, since requests share theirs."""
    shape = Shape(None, None, None)
    shape.plan = plan
    return shape


def options_of(shape: Shape, request: Request | None = None) -> dict[str, Any] | None:
    """The keywords for a subclass's method, which may not take those that were not given.

    None if one of them holds the user's code, which stays in this process.
    """
    views, sampler = list(shape.planned), request and request.sampler
    if shape.own or not all(map(is_built_in, views if sampler is None else [*views, sampler])):
        return None
    options: dict[str, Any] = {"fields": shape.plan.fields, "agent": shape.plan.agent}
    options["view"] = views[0] if len(views) == 1 else views or None
    options["resize"] = dict(shape.plan.resize) or None
    if request is not None:
        names, fractions, equally = request.shares
        options |= {"replace": None if request.replace else False, "beta": request.beta, "sampler": sampler}
        if names and fractions:
            options["mix"] = dict(zip(names, fractions, strict=True))
        else:
            options |= {"partition": names and names[0], "mix": "equal" if equally else None}
    return {name: value for name, value in options.items() if value is not None}

"""Each mistake in a view or a sampler gets an error that names it, and costs no random numbers."""

import numpy as np
import pytest

import replaydb as rdb


def filled(**options):
    buf = rdb.Buffer(50, seed=3, **options)
    step = np.arange(64)
    goals = {"achieved_goal": step[:, None] * 1.0, "desired_goal": np.zeros((64, 1))}
    following = goals | {"achieved_goal": goals["achieved_goal"] + 1}
    buf.extend(obs=goals, next_obs=following, t=step, reward=np.ones(64), done=step % 8 == 7)
    return buf


def sampler_giving(result):
    class Mine(rdb.Sampler):
        def draw(self, rows, size, rng):
            rng.random(3)
            return result(rows, size)

    return Mine()


def view_giving(result):
    class Mine(rdb.View):
        def build(self, source, ids, rng):
            rng.random(3)
            return result(source, ids)

    return Mine()


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: rdb.Offsets({}), ValueError, "empty"),
        (lambda: rdb.Offsets({"t": []}), ValueError, "'t' are empty"),
        (lambda: rdb.Offsets({"t": range(0)}), ValueError, "'t' are empty"),
        (lambda: rdb.Offsets({"t": [0, 0.5]}), ValueError, "whole numbers of steps, not 0.5"),
        (lambda: rdb.Offsets({"t": [np.nan]}), ValueError, "whole numbers"),
        (lambda: rdb.Offsets({"t": [np.inf]}), ValueError, "at most"),
        (lambda: rdb.Offsets({"t": [2**62]}), ValueError, "at most"),
        (lambda: rdb.Offsets({"t": 3}), TypeError, "list of whole numbers"),
        (lambda: rdb.Offsets({"t": [True]}), TypeError, "list of whole numbers"),
        (lambda: rdb.Offsets({"t": [[0], [1]]}), ValueError, "flat list"),
        (lambda: rdb.Offsets([0, 1]), TypeError, "by field name"),
        (lambda: rdb.Offsets({"t": [0]}, pad=True), ValueError, "pad must be"),
        (lambda: rdb.Window(2, before=-1), ValueError, "before"),
        (lambda: rdb.Window(2, stride=0), ValueError, "stride"),
        (lambda: rdb.Episodes(0), ValueError, "max_length"),
        (lambda: rdb.Hindsight(abs, info=3), TypeError, "info"),
        (lambda: rdb.Recent(), ValueError, "either"),
        (lambda: rdb.Recent(5, half_life=5), ValueError, "either"),
        (lambda: rdb.Recent(0), ValueError, "rows"),
        (lambda: rdb.Recent(half_life=0), ValueError, "half_life"),
        (lambda: rdb.Ranked(alpha=-1), ValueError, "alpha"),
        (lambda: rdb.Mixture({}), ValueError, "all zero"),
        (lambda: rdb.Mixture({rdb.Uniform(): -1}), ValueError, r"share of Uniform\(\)"),
        (lambda: rdb.Mixture({rdb.Uniform: 1}), TypeError, "by sampler"),
    ],
)
def test_a_bad_argument_is_refused_at_once(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


FAILURES = [
    ({"view": rdb.Offsets({"speed": [0]})}, rdb.SchemaError, "unknown field 'speed'"),
    ({"view": rdb.Offsets({"t": [-5, 5]}, pad=None)}, rdb.NotEnoughRows, "every step"),
    ({"view": [rdb.Window(2), rdb.Episodes()]}, ValueError, "Window and Episodes cannot be combined"),
    ({"view": [rdb.NStep(2, 1), rdb.NStep(3, 1)]}, ValueError, "only once"),
    ({"view": [view_giving(dict), rdb.NStep(3, 1)]}, ValueError, "put them last"),
    ({"view": [rdb.Hindsight(abs), rdb.Window(2, cross_episodes=True)]}, ValueError, "one episode"),
    ({"view": rdb.Episodes}, TypeError, "view must be"),
    ({"view": rdb.Hindsight(abs, info="info")}, rdb.SchemaError, "unknown field 'info'"),
    ({"view": rdb.Hindsight(interrupt, ratio=1)}, KeyboardInterrupt, None),
    ({"view": rdb.View()}, NotImplementedError, "build"),
    (
        {"view": view_giving(lambda source, ids: {"x": ids[1:]})},
        rdb.SchemaError,
        "'x' a length of 3, but there are 4",
    ),
    ({"view": view_giving(lambda source, ids: {"a": {"b": [1]}})}, rdb.SchemaError, "'a/b' a length of 1"),
    ({"view": view_giving(lambda source, ids: {"x": 1.0})}, rdb.SchemaError, "single float for field 'x'"),
    ({"view": view_giving(lambda source, ids: None)}, TypeError, "must return a dict"),
    ({"view": view_giving(lambda source, ids: source.get(ids + 10**9))}, KeyError, "no row has id"),
    ({"view": view_giving(lambda source, ids: source.get(source.steps(ids, [99])))}, KeyError, "no step"),
    ({"view": view_giving(lambda source, ids: source.steps(ids, [[1]]))}, ValueError, "one for each"),
    ({"view": view_giving(lambda source, ids: source.get(ids)), "fields": "x"}, rdb.SchemaError, "field 'x'"),
    ({"view": view_giving(interrupt), "sampler": rdb.Queue()}, KeyboardInterrupt, None),
    ({"sampler": "uniform"}, TypeError, "sampler must be"),
    ({"sampler": rdb.Sampler()}, NotImplementedError, "draw"),
    ({"sampler": rdb.Recent(3), "replace": False}, rdb.NotEnoughRows, "only 3 different rows"),
    ({"sampler": rdb.Recent(3), "partition": "demo"}, rdb.NotEnoughRows, "'demo' is unknown"),
    ({"sampler": rdb.Queue(), "view": rdb.Window(9)}, rdb.NotEnoughRows, "yet to give"),
    (
        {"sampler": sampler_giving(lambda rows, n: ([len(rows)] * n, 0.5))},
        ValueError,
        "Mine.draw gave the position 50",
    ),
    ({"sampler": sampler_giving(lambda rows, n: ([-1] * n, 0.5))}, ValueError, "position -1"),
    ({"sampler": sampler_giving(lambda rows, n: (np.full(n, 2**63, "u8"), 0.5))}, ValueError, "position"),
    ({"sampler": sampler_giving(lambda rows, n: (np.zeros(n), 0.5))}, ValueError, "must be integers"),
    ({"sampler": sampler_giving(lambda rows, n: ([0], 0.5))}, ValueError, "asked for 4 positions"),
    ({"sampler": sampler_giving(lambda rows, n: ([0] * n, [0.5]))}, ValueError, "4 chances"),
    ({"sampler": sampler_giving(lambda rows, n: ([0] * n, 0))}, ValueError, "the chance 0"),
    ({"sampler": sampler_giving(lambda rows, n: ([0] * n, 2))}, ValueError, "the chance 2"),
    ({"sampler": sampler_giving(lambda rows, n: ([0] * n, np.nan))}, ValueError, "the chance nan"),
    ({"sampler": sampler_giving(lambda rows, n: np.zeros(n, int))}, TypeError, r"\(positions, chances\)"),
    ({"sampler": sampler_giving(lambda rows, n: rows.ids([10**6]))}, ValueError, "position 1000000"),
    ({"sampler": rdb.Mixture({rdb.Queue(): 1, sampler_giving(interrupt): 1})}, KeyboardInterrupt, None),
]


@pytest.mark.parametrize("own", [None, rdb.Prioritized()])
@pytest.mark.parametrize(("options", "error", "cause"), FAILURES)
def test_a_failing_sample_names_the_cause_and_leaves_no_trace(own, options, error, cause):
    buf, twin = filled(sampler=own), filled(sampler=own)
    with pytest.raises(error, match=cause):
        buf.sample(4, **options)
    for sampler in (None, rdb.Queue(), rdb.ByEpisode()):
        assert buf.sample(9, sampler=sampler).ids.tolist() == twin.sample(9, sampler=sampler).ids.tolist()


@pytest.mark.parametrize(
    "sampler", [rdb.Ranked(), rdb.Prioritized(), sampler_giving(lambda rows, n: rows.priorities([0]))]
)
def test_priorities_cannot_be_used_where_none_are_kept(sampler):
    with pytest.raises(ValueError, match=r"sampler=rdb.Prioritized\(\)"):
        filled().sample(4, sampler=sampler)


@pytest.mark.parametrize(
    "options", [{}, {"replace": False}, {"view": rdb.NStep(2, 1)}, {"sampler": rdb.Recent(9)}]
)
def test_a_read_that_fails_after_a_native_draw_gives_its_numbers_back(monkeypatch, options):
    buf, twin = filled(), filled()
    for each in (buf, twin):  # Leaves half of a word in the generator, and makes the short-cuts ready.
        each.sample(3, fields="t", sampler=sampler_giving(lambda rows, n: ([0] * n, 1)))
        each._engine.contents.drawer.generator.integers(5, dtype=np.int32)
    with monkeypatch.context() as patch:
        patch.setattr("replaydb._engine.draws.Batch", interrupt)
        with pytest.raises(KeyboardInterrupt):
            buf.sample(5, **options)
    assert buf._engine.contents.random_state == twin._engine.contents.random_state


@pytest.mark.parametrize("harm", ["clear", "close", "overwrite", "grow"])
def test_a_view_or_sampler_that_changes_the_buffer_cannot_crash_it(harm):
    def do_harm(buf):
        if harm == "grow":
            buf.resize(None)
        if harm in ("overwrite", "grow"):
            buf.extend(buf.get(buf.ids().repeat(40)))
        else:
            getattr(buf, harm)()

    def outcome(buf, **options):
        try:
            batch = buf.sample(4, **options)
        except (KeyError, IndexError, rdb.StateError):
            return "refused"
        return "right" if (batch["t"] == buf.get(batch.ids)["t"]).all() else "wrong"

    a, b = filled(sampler=rdb.Prioritized()), filled(sampler=rdb.Prioritized())
    by_view = outcome(
        a,
        view=[
            rdb.Offsets({"reward": [-1, 1]}),
            view_giving(lambda source, ids: do_harm(a) or source.get(ids)),
        ],
    )
    by_sampler = outcome(b, sampler=sampler_giving(lambda rows, n: do_harm(b) or ([len(rows) - 1] * n, 1)))
    assert by_view == ("right" if harm == "grow" else "refused")
    assert by_sampler == ("right" if harm in ("overwrite", "grow") else "refused")


def test_rows_and_sources_that_were_kept_stay_safe():
    buf, kept = filled(), []
    buf.sample(1, sampler=sampler_giving(lambda rows, n: kept.append(rows) or ([0], 1)))
    buf.sample(1, view=view_giving(lambda source, ids: kept.append(source) or {}))
    buf.resize(5)
    with pytest.raises(IndexError):
        kept[0].ids([40])
    buf.close()
    for call in (lambda: kept[0].ids([0]), lambda: kept[1].get([63]), lambda: kept[1].random_ids(1)):
        with pytest.raises(rdb.StateError, match="closed"):
            call()


@pytest.mark.parametrize(
    "view", [rdb.Window(3), rdb.Offsets({"t": [2]}, pad=None), [rdb.Hindsight(abs, ratio=0), rdb.Window(3)]]
)
def test_get_refuses_a_row_that_lacks_an_unpadded_step(view):
    with pytest.raises(ValueError, match="row 22 lacks steps"):
        filled().get([16, 22], view=view)


def test_huge_offsets_cost_no_more_than_the_episode():
    batch = filled().get([17], view=rdb.Offsets({"t": [-(10**13), 10**13]}))
    assert (batch["t"].tolist(), batch.masks["t"].tolist()) == ([[16, 23]], [[False, False]])
    relabelled = filled().get(
        [17], view=[rdb.Hindsight(abs, ratio=0), rdb.Offsets({"t": [-(10**13), 10**13]})]
    )
    assert relabelled["t"].tolist() == [[16, 23]]


def test_a_class_is_not_taken_for_a_schedule():
    with (
        filled().loader(4, sampler=rdb.Recent, start=1) as loader,
        pytest.raises(TypeError, match="sampler must be"),
    ):
        next(loader)

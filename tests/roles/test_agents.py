"""What `test_games` does not reach: choosing agents, the environment's flag, and rows that are refused."""

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import refused
from tests.systems import needs_share

TWO_STEPS = rdb.NStep(2, 0.5)


def row(t, agents, ending=(), **more):
    return {
        "obs": dict.fromkeys(agents, float(t)),
        "reward": dict.fromkeys(agents, 1),
        "next_obs": dict.fromkeys(agents, t + 1.0),
        "terminated": {agent: agent in ending for agent in agents},
        **more,
    }


def leaving(a="a", b="b", c="c", **options):
    """`a` is in rows 0 and 1, `b` in 0 to 3, and `c` joins for row 3."""
    buf = rdb.Buffer(100, seed=0, **options)
    for t, (agents, ending) in enumerate([((a, b), ()), ((a, b), (a,)), ((b,), ()), ((b, c), (b, c))]):
        buf.add(**row(t, agents, ending, state=np.zeros(3)))
    return buf


def test_a_missing_agent_reads_as_zeros_and_is_not_alive():
    buf = leaving()
    batch = buf.get(buf.ids())
    assert buf.roles["agents"] == ["a", "b", "c"]
    assert batch["next_obs"]["a"].tolist() == [1, 2, 0, 0] and batch["obs"]["c"].tolist() == [0, 0, 0, 3]
    assert batch.alive.T.tolist() == [[1, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 1]]
    assert list(batch) == ["obs", "reward", "next_obs", "terminated", "state"]
    assert buf.get([1], agent="a", view=rdb.Window(4, pad=True)).alive.tolist() == [[1, 0, 0, 0]]


@pytest.mark.parametrize(
    "sampler",
    [
        None,
        rdb.Uniform(),
        rdb.Recent(2),
        rdb.ByEpisode(),
        rdb.Ranked(),
        rdb.Mixture({rdb.Queue(): 1, rdb.Uniform(): 1}),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_every_sampler_draws_only_rows_that_have_the_agent(sampler):
    buf = leaving(sampler=rdb.Prioritized())
    assert set(buf.sample(50, agent="a", sampler=sampler).ids) == {0, 1}
    if not isinstance(sampler, rdb.Mixture):  # A subset has no queue.
        assert set(buf.select([1, 2, 3]).sample(50, agent="a", sampler=sampler).ids) == {1}


def test_counts_and_epochs_go_by_the_agent():
    buf = leaving()
    assert [buf.count(agent=agent) for agent in (None, "a", "c", ["a", "c"])] == [4, 2, 1, 3]
    assert buf.count(rdb.Window(4), agent="c") == 0
    assert sorted(next(buf.epoch(9, agent="a")).ids) == [0, 1]


def test_a_list_of_agents_keeps_its_order():
    batch = leaving(5, 0, 7).get([1, 3], agent=[7, 5], view=TWO_STEPS)
    assert {agent: own.tolist() for agent, own in batch["reward"].items()} == {7: [0, 1], 5: [1, 0]}
    assert batch.alive.tolist() == [[False, True], [True, False]]

    buf = rdb.Buffer(10)
    buf.extend(reward=[[1.0, 2, 3]] * 2, terminated=[[True, False, False], [True, False, True]])
    batch = buf.get([0], agent=[2, 0, 1], view=TWO_STEPS)
    assert (batch["reward"].tolist(), batch.discount.tolist()) == ([[4.5, 1, 3]], [[0, 0, 0.25]])


@pytest.mark.parametrize("agent", [1, -1, "x", [5, 9]])
def test_an_unknown_int_key_is_not_taken_for_an_index(agent):
    with pytest.raises(rdb.SchemaError, match=r"unknown agent.*\[5, 0, 7\]"):
        leaving(5, 0, 7).sample(1, agent=agent)


def test_a_group_has_its_own_axis():
    buf = rdb.Buffer(10)
    for t in range(3):
        terminated = {"red": np.array([True, t == 2]), "blue": np.full(3, t == 2)}
        buf.add(reward={"red": np.ones(2), "blue": np.ones(3)}, terminated=terminated)
    red, blue = (buf.get([0, 1], agent=group, view=TWO_STEPS) for group in ("red", "blue"))
    assert (red["reward"][0].tolist(), red.discount[0].tolist()) == ([1, 1.5], [0, 0.25])
    assert red.alive.tolist() == [[True, True], [False, True]]
    assert blue.discount.tolist() == [[0.25] * 3, [0] * 3]


def test_a_group_without_flags_ends_with_the_environment():
    """As BenchMARL has VMAS."""
    t = np.arange(3.0)
    obs = t[:, None, None] * np.ones((4, 2))
    after = {"agents": {"observation": obs + 1, "reward": np.arange(4.0)[:, None] * np.ones((3, 4, 1))}}
    buf = rdb.Buffer(10)
    buf.extend({"agents": {"observation": obs}, "next": after | {"done": t[:, None] == 2}})
    batch = buf.get([0, 1], agent=[3, 1], view=TWO_STEPS)
    assert batch["next/agents/reward"][..., 0].tolist() == [[4.5, 1.5]] * 2
    assert (batch.discount.tolist(), batch.alive.tolist()) == ([0.25, 0], [[True, True]] * 2)


def test_the_environments_flag_is_no_agent():
    buf = rdb.Buffer(10)
    for a, b, everyone in [
        (False, False, False),
        (True, True, False),
        (False, False, False),
        (False, False, True),
    ] * 2:
        buf.add(reward={"a": 1, "b": 1}, terminated={"a": a, "b": b, "__all__": everyone})
    assert [(len(episode), episode.terminated) for episode in buf.episodes()] == [(4, True)] * 2
    assert buf.get([0, 2], view=TWO_STEPS).discount.tolist() == [[0, 0], [0, 0]]
    assert buf.roles["agents"] == ["a", "b"]


@pytest.mark.parametrize("filler", [0.0, np.nan])
def test_a_reset_still_shows_after_an_agents_end(filler):
    buf = rdb.Buffer(10)
    for t, b in enumerate([0.0, 1, 2, 50, 51]):
        obs, next_obs = ([filler if t else 5.0 + k, b + k] for k in (0, 1))
        buf.add(obs=obs, next_obs=next_obs, terminated=[True, False])
    assert [len(episode) for episode in buf.episodes()] == [3, 2]


@pytest.mark.parametrize("agents", ["b", "abc"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"obs": rdb.Field(dtype="float32"), "next_obs": rdb.Field(dtype="float64")},
        {"obs": rdb.Field(shape=(None,))},
    ],
    ids=["alike", "cast", "ragged"],
)
@pytest.mark.parametrize("evict", ["oldest", "reservoir"])
def test_a_reset_shows_in_the_row_where_agents_first_come_or_go(agents, fields, evict):
    def add(t, agents, stream):
        obs, next_obs = ({agent: [t + k + 0.1] for agent in agents} for k in (0, 1))
        buf.add(row(t, agents) | {"obs": obs, "next_obs": next_obs}, stream=stream)

    buf = rdb.Buffer(10, evict=evict, fields=fields, roles={"agents": list(agents)} if fields else None)
    for stream in ("is reset", "goes on"):
        add(0, "ab", stream)
        add(1, "ab", stream)
    add(0, agents, "is reset")
    add(2, agents, "goes on")
    assert [episode.ids.tolist() for episode in buf.episodes()] == [[0, 1], [2, 3, 5], [4]]


def test_a_team_whose_size_varies_may_share_one_flag():
    buf = rdb.Buffer(
        10, seed=0, fields={"obs": rdb.Field(shape=(None, 2)), "reward": rdb.Field(shape=(None,))}
    )
    for size, ends in [(1, False), (1, True), (3, False), (3, True)]:
        buf.add(obs=np.full((size, 2), size), reward=np.arange(1.0, size + 1), terminated=ends)
    assert [own.tolist() for own in buf.get([0, 2], view=TWO_STEPS)["reward"]] == [[1.5], [1.5, 3, 4.5]]
    batch = buf.get([0, 2], agent=2, view=TWO_STEPS)
    assert (batch["reward"].tolist(), batch.alive.tolist()) == ([0, 4.5], [False, True])
    assert set(buf.sample(50, agent=2).ids) == {2, 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": {"b": 0.0, "typo": 0.0}}, "unknown field 'obs/typo'"),
        (row(4, "bd") | {"state": np.zeros(4)}, "'state' has shape"),
        (row(4, "bd") | {"obs": {"b": 0.0, "d": "text"}}, "obs/d"),
        ({"reward": 1.0}, "'reward' must be a dict"),
    ],
)
def test_a_refused_row_brings_no_agent(change, message):
    buf = leaving()
    with refused(buf, rdb.SchemaError, message):
        buf.add(row(4, "b", state=np.zeros(3)) | change)
    assert buf.roles["agents"] == ["a", "b", "c"]


@pytest.mark.parametrize("through", ["buffer", pytest.param("connection", marks=needs_share)])
@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("name", ["stream", "partition", "priority"])
@pytest.mark.parametrize("value", [-1.5, [1, 2, 3]])
def test_a_refused_option_brings_no_agent(name, value, many, through):
    rows = row(4, "bd", state=np.zeros(3))
    with leaving(sampler=rdb.Prioritized()) as buf:
        target = buf if through == "buffer" else buf.share().connect()
        with refused(buf, (TypeError, ValueError), name):
            if many:
                target.extend({key: [own, own] for key, own in rows.items()}, **{name: value})
            else:
                target.add(rows, **{name: value})
        assert buf.roles["agents"] == ["a", "b", "c"]


def test_a_reset_shows_though_ctrl_c_stopped_the_row_that_brought_an_agent(monkeypatch):
    def ctrl_c_once(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    buf = rdb.Buffer(10)
    for t in range(3):
        buf.add(row(t, "ab"))
    monkeypatch.setattr("replaydb._engine.layouts.running_streams", ctrl_c_once)  # Just after it has joined.
    with pytest.raises(KeyboardInterrupt):
        buf.add(row(50, "bc"))
    buf.add(row(50, "bc"))
    assert [episode.ids.tolist() for episode in buf.episodes()] == [[0, 1, 2], [3]]


def test_a_dict_that_is_not_by_agent_needs_all_its_keys():
    buf = rdb.Buffer(10)
    buf.add(obs={"camera": 1.0, "arm": 2.0}, reward={"speed": 1.0, "energy": 0.0}, terminated=False)
    assert buf.sample(1).alive is None
    with refused(buf, rdb.SchemaError, "missing field 'obs/arm'"):
        buf.add(obs={"camera": 1.0}, reward={"speed": 1.0, "energy": 0.0}, terminated=False)


def test_agents_can_be_declared_or_turned_off():
    buf = rdb.Buffer(10, roles={"agents": ["a", "b"]}, fields={"words": rdb.Field(shape=(None,))})
    buf.add(words={"a": [1, 2]}, reward=1.0)
    buf.add(words={"b": [3]}, reward=1.0)
    assert buf.get([0, 1]).alive.tolist() == [[True, False], [False, True]]

    buf = rdb.Buffer(10, roles={"agents": None})
    buf.add(row(0, "ab"))
    with refused(buf, rdb.SchemaError, "missing field"):
        buf.add(row(1, "b"))
    with pytest.raises(rdb.SchemaError, match="'agents' names"):
        rdb.Buffer(10, roles={"agents": ["x"]}).add(obs=1.0)


@pytest.mark.parametrize("form", ["axis", "keys", "groups", "ragged", "ragged groups"])
@pytest.mark.parametrize("frame", [(), (4,), (16, 16, 3)])
def test_placeholders_are_in_no_return_and_no_statistic(form, frame):
    steps, last = np.arange(5)[:, None], np.array([1, 4, 2])
    is_real = steps <= last
    levels = np.where(is_real, steps + np.array([10, 20, 30]), 255).astype(np.uint8)
    rewards = np.where(is_real, steps + 1.0, np.nan)

    def shaped(values):
        if "groups" in form:
            return {"red": values[:2], "blue": values[2:]}
        return dict(zip("abc", values, strict=True)) if form == "keys" else values

    shapes = {"obs": frame, "reward": (), "terminated": ()} if "ragged" in form else {}
    buf = rdb.Buffer(9, fields={name: rdb.Field(shape=(None, *shape)) for name, shape in shapes.items()})
    for t in range(5):
        obs = np.stack([np.full(frame, level) for level in levels[t]])
        buf.add(obs=shaped(obs), reward=shaped(rewards[t]), terminated=shaped(t >= last))
    assert buf.episode_table()["return"].tolist() == [3 + 15 + 6]

    members = {"obs": [0, 1, 2], "obs/a": [0], "obs/b": [1], "obs/c": [2], "obs/red": [0, 1], "obs/blue": [2]}
    for name, stats in buf.field_stats("obs").items():
        each = [levels[is_real[:, k], k] for k in members[name]]
        if "ragged" in form or len(frame) == 3:
            each = [np.concatenate(each)]
        for key, of in [("mean", np.mean), ("std", np.std), ("max", np.max)]:
            found = stats[key].reshape(len(each), -1)
            np.testing.assert_allclose(found, np.broadcast_to([[of(own)] for own in each], found.shape))

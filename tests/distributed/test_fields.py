"""Added fields, defaults, roles and agents, through a connection and over shards."""

import numpy as np
import pytest

import replaydb as rdb
from tests.distributed.twins import VIEWS, described, ids_of, steps


def test_fields_are_added_and_made_mutable(twins):
    both = twins(None, fields={"note": rdb.Field(dtype=object, default="none")})
    both.add_field("early", np.int16(3))
    both.extend(steps(0, 6), stream=[0, 1] * 3)
    both.add_field("score", np.zeros(2, np.float32))
    both.add_field("score", np.zeros(2, np.float32))
    both.make_mutable("reward")
    both.extend(steps(6, 12), stream=[0, 1, 2] * 2)  # A shard's first rows.
    both.add(n=12, reward=1.0, terminated=True, score=[1, 2], note=["a"], early=4)
    assert both.each(lambda buf: buf.update(ids_of(buf, [1, 8]), score=[[3, 4], [5, 6]], reward=9)) == 2
    both.check(*VIEWS, {"fields": ["score"]})
    assert both.remote.get(ids_of(both.remote, [0, 1, 12]))["score"].tolist() == [[0, 0], [3, 4], [1, 2]]


USES = {
    "fields": lambda buf: "score" in buf.fields,
    "sample": lambda buf: buf.sample(4)["score"].tolist() == [2] * 4,
    "sample it alone": lambda buf: buf.sample(4, fields=["score"])["score"].tolist() == [2] * 4,
    "without repeats": lambda buf: "score" in buf.sample(4, replace=False),
    "the queue": lambda buf: sorted(buf.sample(6, sampler=rdb.Queue())["n"]) == [*range(6)],
    "get": lambda buf: buf.get(buf.ids())["score"].tolist() == [2] * 6,
    "field_stats": lambda buf: buf.field_stats()["score"]["mean"] == 2,
    "update": lambda buf: buf.update(buf.ids(), score=1.0) == 6,
    "add it": lambda buf: buf.extend(steps(6, 8), score=[5, 6]) is ... or 6 in buf.get(buf.ids())["score"],
    "leave it out": lambda buf: buf.extend(steps(6, 8)) is ... or buf.get(buf.ids())["score"][-1] == 2,
}


@pytest.mark.parametrize("use", USES)
def test_a_field_that_another_process_has_added_is_there_at_once(twins, use):
    both = twins(None)
    both.remote.extend(steps(0, 6), stream=[0, 1, 2] * 2)
    both.remote.sample(1)
    both.another().add_field("score", 2.0)
    assert USES[use](both.remote)


def test_a_field_that_is_added_before_any_row_reaches_other_processes(twins):
    both = twins(None)
    assert both.remote.fields == {}
    both.another().add_field("score", 2.0)
    both.plain.add_field("score", 2.0)
    both.extend(steps(0, 3))
    both.check()


def test_hindsight_reads_added_fields(twins):
    both = twins(None)
    for stream in range(3):
        n = np.arange(4) + 4 * stream
        goals = [{"achieved_goal": at * 1.0, "desired_goal": 0.0 * at} for at in (n, n + 1)]
        both.extend(n=n, obs=goals[0], next_obs=goals[1], reward=np.zeros(4), stream=stream)
    both.add_field("bonus", 0.0)
    both.add_field("obs/latent", np.ones(2))
    both.each(lambda buf: buf.update(buf.ids(), bonus=np.arange(12.0)))
    both.each(lambda buf: buf.annotate(buf.episodes()[1], task="push"))
    view = rdb.Hindsight(lambda a, b, bonus: (a == b) + bonus, strategy="final", ratio=1, info="bonus")
    both.check({"view": view}, {"view": [view, rdb.NStep(2, 0.5)]}, {"view": [view, rdb.Window(2)]})


N = np.arange(12)
SPELLINGS = {
    "recognised": (None, {"rews": N * 1.0, "Dones": N % 4 == 3, "obs": N, "obs_next": N + 1}),
    "first": (None, {"reward": N * 1.0, "is_first": N % 4 == 0}),
    "episode": (None, {"reward": N * 1.0, "episode_index": N // 4}),
    "nested": (None, {"obs": N, "next": {"obs": N + 1, "reward": N * 1.0, "done": N % 4 == 3}}),
    "continues": ({"continues": "not_done", "reward": "r"}, {"r": N * 1.0, "not_done": 1.0 * (N % 4 != 3)}),
    "discount": ({"discount": "gamma"}, {"reward": N * 1.0, "gamma": 0.9 * (N % 4 != 3)}),
    "frames": (
        {"next": {"seen": "then"}},
        {
            "reward": N * 1.0,
            "seen": np.tile(N + N // 4, (99, 1)).T,
            "then": np.tile(N + N // 4 + 1, (99, 1)).T,
        },
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_roles_mean_what_they_do_in_one_buffer(twins, spelling):
    roles, rows = SPELLINGS[spelling]
    both = twins(None, roles=roles)
    both.each(lambda buf: buf.roles)
    for stream in range(3):
        both.extend(rows, n=N + 12 * stream, stream=stream)
    both.check(*VIEWS)
    assert [len(episode) for episode in both.remote.episodes()] == [4] * 9


def test_a_role_that_names_no_field_settles_nothing(twins):
    both = twins(None, roles={"reward": "r"})
    with pytest.raises(rdb.SchemaError, match="'r'"):
        both.remote.add(n=0, reward=1.0)
    both.add(n=0, r=1.0)
    both.check()


SHARED = {"n": rdb.Field(shared=True)}


def parallel_step(n, agents, ending=(), is_last=False):
    """As PettingZoo's parallel API gives it, with RLlib's flag for the whole."""
    return {
        "n": n,
        "obs": {agent: np.full(2, n, np.float32) for agent in agents},
        "action": dict.fromkeys(agents, n % 3),
        "reward": {agent: n + k / 8 for k, agent in enumerate(agents)},
        "terminated": {agent: is_last or agent in ending for agent in agents} | {"__all__": is_last},
    }


@pytest.mark.parametrize(("a", "b", "c"), ["abc", (0, 1, 7)])
@pytest.mark.parametrize("by_another", [False, True])
def test_agents_leave_and_join(twins, a, b, c, by_another):
    both = twins(None, fields=SHARED)
    both.add(parallel_step(0, [a, b]))
    both.check({"agent": a})
    other = both.another() if by_another else both.remote
    game = [([a, b], [b]), ([a], []), ([a, c], []), ([a, b, c], [a]), ([b, c], [])]
    for k, (agents, ending) in enumerate(game):
        for buf in (other, both.plain):
            buf.add(parallel_step(1 + k, agents, ending, k == 4), stream=1)
        len(other)  # Its rows are in before the next one's.
        if k == 1:
            assert set(both.remote.sample(100, agent=b).ids) == set(ids_of(both.remote, [0, 1]))
    for k, (agents, ending) in enumerate(game):
        both.add(parallel_step(10 + k, agents, ending, k == 4), stream=2)
    both.check(*VIEWS, *({**view, "agent": agent} for view in [{}, *VIEWS] for agent in (a, b, c, [c, a])))
    assert not both.remote.get(ids_of(both.remote, [2]), agent=b).alive[0]


def test_first_rows_from_which_agents_are_missing(twins):
    both, rows = twins(None, fields=SHARED), [parallel_step(n, ["a", "b"][: 2 - n % 2]) for n in range(6)]
    both.extend({key: [row[key] for row in rows] for key in rows[0]}, stream=[0, 0, 1, 1, 2, 2])
    both.check(*VIEWS, {"agent": "b"})
    assert set(both.remote.sample(100, agent="b")["n"]) == {0, 2, 4}


def test_a_bad_row_with_a_new_agent_adds_no_field(twins):
    both = twins(None, fields=SHARED)
    both.add(parallel_step(0, ["a", "b"]))
    bad = parallel_step(1, ["a", "b", "c"])
    bad["obs"]["a"] = np.zeros(5)
    with pytest.raises(rdb.SchemaError, match="obs/a"):
        both.remote.add(bad)
    both.check()


def test_groups_have_their_own_axes(twins):
    both = twins(None, fields=SHARED)
    for n in range(12):
        sizes = {"red": 2, "blue": 3}
        both.add(
            n=n,
            obs={name: np.full((size, 2), n) for name, size in sizes.items()},
            reward={name: np.arange(size) + n * 1.0 for name, size in sizes.items()},
            terminated={name: np.arange(size) < (n % 4) * size / 3 for name, size in sizes.items()},
            stream=n // 4,
        )
    both.check(*VIEWS, {"agent": "blue", "view": rdb.NStep(2, 0.5)})


def test_a_teams_size_varies(twins):
    ragged = {name: rdb.Field(shape=(None,)) for name in ("reward", "terminated")}
    both = twins(None, fields=SHARED | ragged)
    for stream, sizes in enumerate([(3, 2, 2, 1), (2, 3), (1, 1, 2)]):
        for step, size in enumerate(sizes):
            ended = np.full(size, step == len(sizes) - 1)
            both.add(n=10 * stream + step, reward=np.arange(size) + 1.0, terminated=ended, stream=stream)
    both.check(*VIEWS, {"agent": 1})
    both.each(lambda buf: described(buf, buf.get(buf.ids(), view=rdb.NStep(2, 0.5)).padded()))

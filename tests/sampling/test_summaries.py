"""`episode_table`, `where` and `field_stats`, against NumPy on all the rows at once."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import replaydb as rdb
from replaydb.sampling import field_stats, scanning


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(scanning, "_MOST_ROWS", 7)
    monkeypatch.setattr(scanning, "_MOST_VARYING_ROWS", 7)


def test_the_table_agrees_with_the_episodes(small_blocks):
    buf, rng = rdb.Buffer(150), np.random.default_rng(0)
    for _ in range(50):
        for partition in ("a", 2):
            buf.extend(
                reward=rng.random(2), terminated=rng.random(2) < 0.1, stream=[0, "s"], partition=partition
            )
    buf.remove(buf.ids()[40:43])
    for partition in (None, 2):
        table, episodes = buf.episode_table(partition), buf.episodes(partition)
        assert list(table) == [
            "first_id",
            "partition",
            "stream",
            "length",
            "return",
            "terminated",
            "complete",
        ]
        assert table["first_id"].tolist() == [episode.ids[0] for episode in episodes]
        assert table["length"].tolist() == list(map(len, episodes))
        for name in ("partition", "stream", "terminated", "complete"):
            assert table[name].tolist() == [getattr(episode, name) for episode in episodes]
        assert_allclose(table["return"], [buf.get(episode.ids)["reward"].sum() for episode in episodes])
    for empty in (buf.episode_table("unknown"), rdb.Buffer(1).episode_table()):
        assert list(empty) == list(table) and not any(map(len, empty.values()))


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        ({"x": np.ones(4)}, {}, {"return": [np.nan] * 2}),
        ({"rews": np.full(4, 100, np.int8)}, {}, {"return": [200, 200]}),
        ({"pay": np.ones((4, 1)), "reward": np.zeros(4)}, {"roles": {"reward": "pay"}}, {"return": [2, 2]}),
        ({"next": {"reward": np.ones(4)}, "reward": np.zeros(4)}, {}, {"return": [2, 2]}),
        (
            {"reward": np.ones((4, 2)) * [1, 2]},
            {},
            {"return": [6, 6], "return/0": [2, 2], "return/1": [4, 4]},
        ),
        (
            {"reward": {"red": np.ones((4, 2)), "blue": np.arange(4)}},
            {},
            {"return": [5, 9], "return/red/0": [2, 2], "return/red/1": [2, 2], "return/blue": [1, 5]},
        ),
        (
            {"reward": [np.ones(n) for n in range(4)]},
            {"fields": {"reward": rdb.Field(shape=(None,))}},
            {"return": [1, 5]},
        ),
    ],
)
def test_returns(rows, options, expected):
    buf = rdb.Buffer(None, **options)
    buf.extend(rows, stream=[0, 0, 1, 1])
    returns = {name: column for name, column in buf.episode_table().items() if name.startswith("return")}
    np.testing.assert_equal(returns, expected)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([True, False], bool),
        ([-(2**63), 2**63 - 1], np.int64),
        ([1, 2**70], object),
        ([0.5, -1.0], np.float64),
        ([1, 0.5], np.float64),
        ([True, None], object),
        (["lift", None], object),
    ],
)
def test_an_attrs_column_holds_its_values(values, dtype):
    buf = rdb.Buffer(None)
    for value in values:
        buf.add(x=0)
        buf.end_episode(attrs={} if value is None else {"value": value})
    column = buf.episode_table()["value"]
    assert (column.tolist(), column.dtype) == (values, dtype)


def test_pandas_takes_the_table():
    pandas = pytest.importorskip("pandas")
    buf = rdb.Buffer(None)
    for k in range(4):
        buf.extend(reward=np.full(3, k), stream="s" if k else 0)
        buf.end_episode("s" if k else 0, attrs={"task": "ab"[k % 2], "goal": np.array([k, 1.0])})
    frame = pandas.DataFrame(buf.episode_table())
    assert frame.groupby("task")["return"].mean().to_dict() == {"a": 3, "b": 6}
    assert np.stack(frame["goal"]).tolist() == [[k, 1] for k in range(4)]
    chosen = buf.select(frame.query("task == 'b'").first_id, whole_episodes=True)
    assert chosen.ids().tolist() == [3, 4, 5, 9, 10, 11]


def test_an_attr_never_hides_a_column():
    buf = rdb.Buffer(None)
    buf.extend(x=np.arange(3))
    buf.end_episode(attrs={"length": 10, "attrs/length": 20, "task": "lift"})
    table = {name: column.tolist() for name, column in buf.episode_table().items()}
    assert [table[name] for name in ("length", "attrs/attrs/length", "attrs/length", "task")] == [
        [3],
        [10],
        [20],
        ["lift"],
    ]


def test_where(small_blocks):
    buf = rdb.Buffer(40)
    buf.extend(x=np.arange(50.0), y=np.arange(50), partition=np.arange(50) % 2)
    ids = buf.ids()
    x = buf.get(ids)["x"]
    assert_array_equal(buf.where(lambda batch: batch["x"] % 3 == 0), ids[x % 3 == 0])
    assert_array_equal(buf.where(lambda batch: batch.partitions == 1, fields=[]), buf.ids(1))
    assert_array_equal(
        buf.where(lambda batch: np.where(batch["x"] > 30, 1, np.nan)[:, None], "x"), ids[x > 30]
    )
    assert_array_equal(buf.select(ids[:9]).where(lambda batch: batch["y"] >= 0), ids[:9])
    assert rdb.Buffer(1).where(lambda batch: batch["x"]).dtype == np.int64
    for wrong in (
        lambda batch: True,
        lambda batch: None,
        lambda batch: batch.ids[:1],
        lambda batch: np.ones((7, 2)),
    ):
        with pytest.raises(ValueError, match="one bool for each"):
            buf.where(wrong)
    with pytest.raises(KeyError, match="no field 'y'"):
        buf.where(lambda batch: batch["y"] > 0, fields="x")
    with pytest.raises(TypeError, match="takes a function"):
        buf.where(x > 0)


def test_where_leaves_out_rows_that_go_meanwhile(small_blocks):
    buf = rdb.Buffer(None)
    buf.extend(x=np.arange(30))
    found = buf.where(lambda batch: batch["x"] >= 0 * buf.remove(np.arange(7, 16)))
    assert found.tolist() == [*range(7), *range(16, 30)]


def assert_stats(stats, values, axis):
    values = values.astype(np.float64)
    expected = {name: getattr(np, name)(values, axis) for name in ("mean", "std", "min", "max")}
    expected |= {"q01": np.quantile(values, 0.01, axis), "q99": np.quantile(values, 0.99, axis)}
    assert list(stats) == list(expected)
    for name, value in expected.items():
        assert_allclose(stats[name], value, rtol=1e-7, atol=1e-12, strict=True, err_msg=name)


@pytest.mark.parametrize("rows", [1, 2, 350])
@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [
        ((), np.float32, 0),
        ((), bool, 0),
        ((5,), np.uint8, 0),
        ((2, 3), np.int64, 0),
        ((2, 3, 4), np.float16, 0),
        ((6, 5, 3), np.uint8, (0, 1, 2)),
        ((4, 8, 8), np.uint8, (0, 2, 3)),
        ((2, 6, 6, 3), np.uint8, (0, 1, 2, 3)),
        ((16, 16), np.uint8, None),
        ((3, 16, 16), np.float32, (0, 2, 3)),
    ],
)
def test_stats_are_numpys(small_blocks, rows, shape, dtype, axis):
    values = np.random.default_rng(0).uniform(0, 255, (rows, *shape)).astype(dtype)
    buf = rdb.Buffer(None)
    buf.extend(obs={"x": values})
    assert_stats(buf.field_stats()["obs/x"], values, axis)


def test_stats_of_awkward_fields(small_blocks):
    rng = np.random.default_rng(0)
    clouds = [rng.normal(size=(n % 9, 3)) for n in range(100)]
    far = 1e6 + rng.normal(size=100)
    holed = rng.normal(size=(100, 2))
    holed[50, 0] = np.nan
    buf = rdb.Buffer(None, fields={"cloud": rdb.Field(shape=(None, 3)), "text": rdb.Field(dtype=object)})
    buf.extend(cloud=clouds, far=far, holed=holed, text=["a"] * 100, nothing=np.zeros((100, 0)))
    stats = buf.field_stats()
    assert list(stats) == ["cloud", "far", "holed", "nothing"] and stats["nothing"]["mean"].shape == (0,)
    for name, values in (("cloud", np.concatenate(clouds)), ("far", far), ("holed", holed)):
        assert_stats(stats[name], values, 0)
    assert_stats(buf.select(np.arange(10)).field_stats("far")["far"], far[:10], 0)
    assert np.isnan(buf.select([0]).field_stats()["cloud"]["mean"]).all()
    with pytest.raises(rdb.SchemaError, match="'text' has no statistics"):
        buf.field_stats(["text"])
    with pytest.raises(rdb.SchemaError, match="unknown field"):
        buf.field_stats(["near"])
    with pytest.raises(rdb.NotEnoughRows):
        rdb.Buffer(1).field_stats()


@pytest.mark.parametrize(("other", "key"), [("a", "b"), (0, 1)])
def test_stats_leave_out_a_missing_agent(other, key):
    buf = rdb.Buffer(None)
    for x in (2.0, 4.0, None, None):
        keys = [other] + [key] * (x is not None)
        values = dict.fromkeys(keys, x or 9.0)
        buf.add(obs=values, action=values, next_obs=values, terminated=dict.fromkeys(keys, False))
    stats = buf.field_stats()
    assert [stats[f"{name}/{key}"]["mean"] for name in ("obs", "next_obs")] == [3, 3]
    assert stats[f"obs/{other}"]["mean"] == 6 and list(stats) == list(buf.fields)


def test_quantiles_of_too_many_values_are_close(monkeypatch):
    monkeypatch.setattr(field_stats, "_TAIL_VALUES", 1000)
    buf, values = rdb.Buffer(None), np.arange(400_000) / 400_000
    buf.extend(x=values)
    stats = buf.field_stats()["x"]
    assert_allclose([stats["q01"], stats["q99"]], [0.01, 0.99], atol=0.001)
    assert_allclose([stats["mean"], stats["max"]], [values.mean(), values.max()])


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(scanning, "_BLOCK_BYTES", 1 << 17)
    buf = rdb.Buffer(None)
    buf.extend(x=np.random.default_rng(0).random((20_000, 100)))
    tracemalloc.start()
    try:
        buf.field_stats()
        buf.where(lambda batch: batch["x"][:, 0] > 0.5)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16_000_000 / 4

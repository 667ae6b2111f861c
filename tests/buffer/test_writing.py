"""How fields are inferred, what is cast, and what is refused."""

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, column, contents, refused, steps

DTYPES = sorted({np.dtype(code).name for code in "?bBhHiIlLefdgFDG"})


def put(buf, how, **row):
    """Writes one row with `add` or with `extend`."""
    if how == "add":
        return buf.add(row)

    def listed(value):
        if isinstance(value, dict):
            return {key: listed(item) for key, item in value.items()}
        return value[None] if isinstance(value, np.ndarray | np.generic) else [value]

    return buf.extend(listed(row))[0]


@pytest.fixture(params=["add", "extend"])
def how(request):
    return request.param


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_number_dtype_is_kept(dtype, tmp_path):
    values = np.arange(12).reshape(4, 3).astype(dtype)
    with rdb.Buffer(10, tmp_path) as buf:
        buf.add(odd=True, array=values[0], scalar=values[0, 1])
        buf.extend(odd=[True] * 3, array=values[1:], scalar=values[1:, 1])
    with rdb.open(tmp_path) as buf:
        batch = buf.get(buf.ids())
    np.testing.assert_array_equal(batch["array"], values, strict=True)
    np.testing.assert_array_equal(batch["scalar"], values[:, 1], strict=True)


@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        ("x", True, np.bool_),
        ("x", 3, np.int64),
        ("x", 0.1, np.float64),
        ("x", [1, 2], np.int64),
        ("x", (1, 2.5), np.float64),
        ("reward", 0, np.float32),
        ("reward", True, np.float32),
        ("reward", 0.1, np.float32),
        ("reward", np.float64(0.1), np.float64),
        ("reward", np.int8(1), np.int8),
    ],
)
def test_the_first_row_sets_the_dtype(name, value, dtype, how):
    buf = rdb.Buffer(4)
    put(buf, how, **{name: value})
    assert_same(buf.get([0])[name], np.array([value], dtype))


def test_a_first_reward_of_zero_does_not_round_later_ones():
    buf = rdb.Buffer(4)
    buf.add(reward=0)
    buf.add(reward=0.5)
    assert column(buf, "reward") == [0, 0.5]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.float32, 0.1),
        (np.float32, np.array([0.1, np.nan, -np.inf])),
        (np.float16, np.float32(0.1)),
        (np.float64, np.float32(0.1)),
        (np.float32, 3),
        (np.float32, True),
        (np.uint8, 255),
        (np.uint8, np.array([0, 255])),
        (np.int64, 2.0),
        (np.int32, np.array([-4.0, 7.0])),
        (np.int64, -(2**63)),
        (np.uint64, 2**64 - 1),
        (np.bool_, 1),
        (np.bool_, 0.0),
        (np.int32, np.array([1, 2], ">i4")),
    ],
)
def test_a_harmless_cast_is_made(dtype, value, how):
    buf = rdb.Buffer(4)
    buf.add(x=np.zeros(np.shape(value), dtype))
    row_id = put(buf, how, x=value)
    assert_same(buf.get([row_id])["x"], np.array([value], dtype))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.int64, 0.5),
        (np.int64, np.array([1.0, 1.5])),
        (np.int64, float("nan")),
        (np.int64, float("inf")),
        (np.int64, 2**63),
        (np.int64, 2.0**63),
        (np.uint64, 2.0**64),
        (np.float64, np.int64(2**63 - 1)),
        (np.float32, np.uint64(2**64 - 1)),
        (np.int64, 10**30),
        (np.int64, np.uint64(2**63)),
        (np.uint64, np.int64(-1)),
        (np.uint8, 256),
        (np.uint8, -1),
        (np.uint8, np.array([1, 300])),
        (np.int8, np.array([200], np.uint8)),
        (np.float32, 2**24 + 1),
        (np.float32, np.array([2**24 + 1])),
        (np.float64, 2**53 + 1),
        (np.float64, np.int64(2**53 + 1)),
        (np.bool_, 2),
        (np.bool_, 0.5),
        (np.float64, 1 + 2j),
        (np.float64, None),
        (np.float64, "1.5"),
    ],
)
def test_a_cast_that_changes_the_value_is_refused(dtype, value, how):
    buf = rdb.Buffer(1)
    buf.add(before=1, action=np.zeros(np.shape(value), dtype))
    with refused(buf, rdb.SchemaError, "action"):
        put(buf, how, before=2, action=value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": np.zeros(4)}, r"(?s)action.*\b4\b"),
        ({"action": np.zeros((1, 3))}, "action"),
        ({"action": np.zeros(1)}, "action"),
        ({"action": 0.0}, "action"),
        ({"action": [0.0, [1.0], 2.0]}, "action"),
        ({"action": {"x": 0.0}}, "action"),
        ({"obs": 0.0}, "obs"),
        ({"obs": {"arm": 1.0}}, "obs/leg"),
        ({"obs": {"arm": 1.0, "tail": 2.0}}, "obs/(leg|tail)"),
        ({"obs": {"arm": 1.0, "leg": 2.0, "tail": 3.0}}, "obs/tail"),
        ({"bonus": 1.0}, "bonus"),
        ({"action": ...}, "action"),
    ],
)
def test_a_row_that_does_not_fit_is_refused_and_evicts_nothing(change, message, how):
    buf, row = rdb.Buffer(1), {"obs": {"arm": 0.0, "leg": 0.0}, "action": np.zeros(3)}
    buf.add(row)
    with refused(buf, rdb.SchemaError, message):
        put(buf, how, **{name: value for name, value in (row | change).items() if value is not ...})
    assert buf.add(row) == 1


def test_a_varying_shape_shows_the_declaration_to_write(how):
    buf = rdb.Buffer(5)
    buf.add(points=np.zeros((3, 3)))
    with refused(buf, rdb.SchemaError, r"(?s)points.*Field\(shape=\(None, 3\)"):
        put(buf, how, points=np.zeros((7, 3)))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "field"),
        ({"x": 1, "task": "reach"}, r"(?s)task.*dtype=object"),
        ({"x": 1, "info": None}, r"(?s)info.*dtype=object"),
        ({"obs": {1.5: 2.0}}, "obs"),
    ],
)
def test_a_refused_first_row_fixes_no_fields(row, message):
    buf = rdb.Buffer(5)
    with refused(buf, rdb.SchemaError, message):
        buf.add(row)
    buf.add(other=1.5)
    assert list(buf.fields) == ["other"]


@pytest.mark.parametrize("options", [{"priority": -1.0}, {"stream": 1.5}, {"partition": None}])
def test_a_first_row_with_bad_options_fixes_no_fields(options):
    buf = rdb.Buffer(5, sampler=rdb.Prioritized())
    with refused(buf, (ValueError, TypeError), next(iter(options))):
        buf.add(x=1, **options)
    with refused(buf, (ValueError, TypeError), next(iter(options))):
        buf.extend(x=[1], **options)


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        ({"shape": (2,)}, np.zeros(3)),
        ({"shape": (None, 2)}, np.zeros((4, 3))),
        ({"dtype": np.uint8}, 300),
        ({"stack_axis": 2}, np.zeros((4, 3))),
        ({"stack_axis": 0, "stack_size": 3}, np.zeros((4, 3))),
    ],
)
def test_a_first_row_must_fit_its_declaration(declared, value):
    buf = rdb.Buffer(5, fields={"pixels": rdb.Field(**declared)})
    with refused(buf, rdb.SchemaError, "pixels"):
        buf.add(pixels=value)


def test_a_misspelt_declaration_is_not_ignored():
    buf = rdb.Buffer(5, fields={"pixles": rdb.Field(compress=True)})
    with refused(buf, rdb.SchemaError, "pixles"):
        buf.add(pixels=np.zeros(3))


def test_declarations_reach_leaves_and_next_fields():
    buf = rdb.Buffer(5, fields={"obs": rdb.Field(dtype=np.float16), "goal/xy": rdb.Field(dtype=np.int8)})
    obs = {"arm": [0.5], "hand": {"grip": 1.0}}
    buf.add(obs=obs, next_obs=obs, goal={"xy": [1, 2], "z": 3})
    halves = [f"{top}/{leaf}" for top in ("obs", "next_obs") for leaf in ("arm", "hand/grip")]
    expected = dict.fromkeys(halves, np.float16) | {"goal/xy": np.int8, "goal/z": np.int64}
    assert {name: field.dtype for name, field in buf.fields.items()} == expected


def test_dicts_nest_in_any_key_order_and_keys_may_hold_anything(tmp_path):
    with rdb.Buffer(5, tmp_path) as buf:
        buf.add({"obs": {"a/b": 1, "deep": {"é <b>": 2}}, "stream": 3, "row": 4})
        buf.add({"row": 8, "stream": 7, "obs": {"deep": {"é <b>": 6}, "a/b": 5}})
    with rdb.open(tmp_path) as buf:
        obs = {"a/b": np.array([1, 5]), "deep": {"é <b>": np.array([2, 6])}}
        assert_same(buf.get([0, 1]), {"obs": obs, "stream": np.array([3, 7]), "row": np.array([4, 8])})


def test_a_field_without_elements_is_kept(tmp_path):
    with rdb.Buffer(5, tmp_path) as buf:
        buf.add(action=np.zeros((0, 3), np.float32))
    with rdb.open(tmp_path) as buf:
        assert_same(buf.sample(2)["action"], np.zeros((2, 0, 3), np.float32))


@pytest.mark.parametrize("size", [3, 3000])
def test_values_are_copied_in_and_out(size, how):
    buf, obs = rdb.Buffer(5), np.ones(size)
    put(buf, how, obs=obs, next_obs=obs)
    obs[:] = 2
    for batch in (buf.get([0]), buf.sample(1)):
        batch["obs"][:] = 3
        assert (batch["next_obs"] == 1).all()
    assert (buf.get([0])["obs"] == 1).all()


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.tolist(),
        list,
    ],
)
@pytest.mark.parametrize("width", [3, 300])
def test_any_memory_layout_is_accepted(layout, width):
    values = np.arange(8.0 * width).reshape(4, 2, width)
    buf = rdb.Buffer(10)
    buf.add(x=layout(values[0]))
    buf.add(x=layout(values[1]))
    buf.extend(x=layout(values[2:]))
    assert_same(buf.get(buf.ids())["x"], values)


def test_torch_tensors_are_accepted():
    torch = pytest.importorskip("torch")

    values = torch.arange(6.0, requires_grad=True).reshape(3, 2)
    buf = rdb.Buffer(5, sampler=rdb.Prioritized())
    buf.add(x=values[0], y=values[0, 1])
    buf.extend(x=values[1:], y=values[1:, 1], stream=torch.arange(2))
    buf.update_priorities(torch.arange(3), values[:, 0])
    expected = values.detach().numpy()
    assert_same(buf.get(buf.ids()), {"x": expected, "y": expected[:, 1]})
    assert buf.priorities(buf.ids()).tolist() == [0, 2, 4]


def test_jax_arrays_are_accepted():
    jax = pytest.importorskip("jax")

    expected = np.arange(6, dtype=np.float32).reshape(3, 2)
    buf = rdb.Buffer(5)
    buf.add(x=jax.device_put(expected[0]))
    buf.extend(x=jax.device_put(expected[1:]))
    assert_same(buf.get(buf.ids())["x"], expected)


def test_extend_is_the_same_adds_in_order(any_chunks):
    rng, rows = np.random.default_rng(0), steps(0, 300)
    streams, partitions, priorities = rng.integers(3, size=300), rng.choice(["a", "b"], 300), rng.random(300)
    bulk, single = (rdb.Buffer(50, sampler=rdb.Prioritized()) for _ in range(2))
    ids = bulk.extend(rows, stream=streams, partition=partitions, priority=priorities)
    expected = [
        single.add({k: v[i] for k, v in rows.items()}, stream=s, partition=p, priority=priorities[i])
        for i, (s, p) in enumerate(zip(streams, partitions, strict=True))
    ]
    assert_same(ids, np.array(expected))
    assert_same(contents(bulk), contents(single))


def test_extending_by_nothing_changes_nothing():
    buf = rdb.Buffer(2)
    assert_same(buf.extend(steps(0, 0)), np.zeros(0, np.int64))
    buf.extend(steps(0, 2))
    assert_same(buf.extend(steps(0, 0), stream=[]), np.zeros(0, np.int64))
    assert buf.ids().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"y": [1, 2]}, "y"),
        ({"y": 1}, "y"),
        ({"y": [1, 2, 0.5]}, "y"),
        ({"stream": [0, 1]}, "stream"),
        ({"stream": [0, 1, None]}, "stream"),
        ({"partition": [0, 1, 2, 3]}, "partition"),
        ({"partition": np.array([0.5, 1, 2])}, "partition"),
        ({"priority": [1.0, 2.0]}, "priority"),
        ({"priority": [1.0, 2.0, np.nan]}, "(?i)priorit"),
    ],
)
def test_a_bad_extend_adds_none_of_its_rows(change, name):
    buf = rdb.Buffer(2, sampler=rdb.Prioritized())
    buf.extend(x=[0, 1], y=[0, 1])
    with refused(buf, (ValueError, TypeError), rf"{name}"):
        buf.extend(**{"x": [1, 2, 3], "y": [1, 2, 3]} | change)


def test_clear_keeps_the_fields_and_never_reuses_an_id():
    buf = rdb.Buffer(5)
    buf.extend(x=[0, 1, 2])
    buf.clear()
    assert (len(buf), buf.partitions, buf.episodes(), list(buf.fields)) == (0, {}, [], ["x"])
    assert buf.add(x=3) == 3


def test_resize_drops_the_oldest_rows_or_makes_room():
    buf = rdb.Buffer(5)
    buf.extend(x=np.arange(7))
    buf.resize(3)
    assert column(buf, "x") == [4, 5, 6]
    buf.resize(6)
    buf.extend(x=np.arange(7, 11))
    assert column(buf, "x") == [5, 6, 7, 8, 9, 10]
    with refused(buf, ValueError, "capacity"):
        buf.resize(0)

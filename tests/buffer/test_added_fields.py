"""Defaults, fields that a filled buffer gains, and padding."""

import numpy as np
import pytest

import replaydb as rdb


def segment_bytes(path):
    return sum(file.stat().st_size for file in path.glob("segments/*"))


def test_rows_may_leave_out_fields_with_defaults(tmp_path):
    fields = {
        "cost": rdb.Field(default=0.5),
        "obs/goal": rdb.Field(shape=(2,), dtype="float32", default=7),
        "note": rdb.Field(dtype=object, default=None),
        "tokens": rdb.Field(shape=(None,), dtype="int32", default=[]),
    }
    with rdb.Buffer(10, tmp_path, fields=fields) as buf:
        buf.add(obs={"x": 0})
        buf.add({"obs": {"goal": [1, 2], "x": 1}, "cost": 2, "note": "seen", "tokens": [3]})
    with rdb.Buffer(10, tmp_path, fields=fields) as buf:
        buf.extend(obs={"x": [2, 3]}, cost=[4.0, 5.0])
        rows = buf.get(buf.ids())
        with pytest.raises(rdb.SchemaError, match="missing field 'obs/x'"):
            buf.add(cost=1.0)
        assert len(buf) == 4
    assert rows["cost"].tolist() == [0.5, 2, 4, 5]
    assert rows["obs/goal"].tolist() == [[7, 7], [1, 2], [7, 7], [7, 7]]
    assert rows["note"] == [None, "seen", None, None]
    assert [tokens.tolist() for tokens in rows["tokens"]] == [[], [3], [], []]
    with pytest.raises(rdb.SchemaError, match="is declared as"):
        rdb.Buffer(10, tmp_path, fields={"cost": rdb.Field(default=1.5)})


@pytest.mark.parametrize("default", [[1, 2], 0.5, np.zeros((3, 1))])
def test_a_default_that_does_not_fit_is_refused(default):
    buf = rdb.Buffer(10, fields={"x": rdb.Field(default=default)})
    with pytest.raises(rdb.SchemaError, match="the default does not fit: field 'x'"):
        buf.add(x=np.arange(3))
    assert len(buf) == 0


def test_an_added_field_holds_its_default_until_updated(tmp_path):
    with rdb.Buffer(6, tmp_path, seed=0) as buf:
        ids = buf.extend(obs={"x": np.arange(4)}, reward=np.ones(4), partition=[0, 0, 1, 1])
        assert list(buf.sample(2)) == ["obs", "reward"]
        before = buf.checkpoint().number
        buf.add_field("obs/latent", np.float32([1, 2]))
        buf.add_field("score", -1.0)
        buf.update(ids[1], score=5.0)
        buf.add(obs={"x": 4}, reward=0)
        buf.add(obs={"x": 5, "latent": [8, 9]}, reward=0, score=3)
        assert list(buf.sample(2)) == ["obs", "reward", "score"]
    with rdb.open(tmp_path) as buf:
        buf.add_field("score", -1.0)
        rows = buf.get(buf.ids())
        assert rows["obs/x"].tolist() == [0, 1, 4, 5, 2, 3]
        assert rows["score"].tolist() == [-1, 5, -1, 3, -1, -1]
        assert rows["obs/latent"].tolist() == [[1, 2]] * 3 + [[8, 9]] + [[1, 2]] * 2
        assert rows["obs/latent"].dtype == np.float32
    assert list(rdb.open(tmp_path, checkpoint=before, readonly=True).fields) == ["obs/x", "reward"]


@pytest.mark.parametrize(
    ("name", "default", "error", "says"),
    [
        ("x", 0.0, rdb.SchemaError, "the buffer has it as"),
        ("x/y", 0.0, rdb.SchemaError, "is not a dict"),
        ("text", "abc", rdb.SchemaError, "must be numbers"),
        (3, 0.0, TypeError, "named by a str"),
    ],
)
def test_a_field_that_cannot_be_added_changes_nothing(name, default, error, says):
    buf = rdb.Buffer(5)
    buf.add(x=1)
    with pytest.raises(error, match=says):
        buf.add_field(name, default)
    assert list(buf.fields) == ["x"]


def test_fields_of_every_kind_can_be_made_mutable(tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (6, 4, 500), np.uint8)
    fields = {"image": rdb.Field(stack_axis=0, compress=True), "words": rdb.Field(shape=(None,))}

    def row(k):
        return {"image": frames[k], "words": np.arange(k + 1), "reward": float(k)}

    with rdb.Buffer(5, tmp_path, fields=fields) as buf:
        ids = [buf.add(row(k)) for k in range(4)]
        for name in ("image", "words", "reward", "reward"):
            buf.make_mutable(name)
        buf.update(ids[2], image=frames[0], words=[9], reward=100.0)
        buf.add(row(4))
    with rdb.Buffer(5, tmp_path, fields=fields) as buf:
        buf.add(row(5))
        rows = buf.get(buf.ids())
        assert buf.get(ids[1:2], view=rdb.NStep(2, 1.0))["reward"] == 101
        with pytest.raises(rdb.SchemaError, match="unknown field 'cost'"):
            buf.make_mutable("cost")
    assert np.array_equal(rows["image"], frames[[1, 0, 3, 4, 5]])
    assert [words[-1] for words in rows["words"]] == [1, 9, 3, 4, 5]
    assert rows["reward"].tolist() == [1, 100, 3, 4, 5]


def test_neither_call_rewrites_other_fields(tmp_path):
    wide = np.random.default_rng(0).random((2000, 100))
    with rdb.Buffer(None, tmp_path, fields={"state": rdb.Field(mutable=True)}, keep=None) as buf:
        ids = buf.extend(obs=wide, state=wide, reward=np.ones(2000, "f4"))
        buf.checkpoint()
        before = segment_bytes(tmp_path)
        buf.add_field("score", 1.0)
        buf.make_mutable("reward")
        buf.update(ids, score=wide[:, 0])
    assert segment_bytes(tmp_path) - before < 2 * 2000 * (8 + 4)


def test_an_empty_buffer_takes_both_as_declarations():
    buf = rdb.Buffer(5)
    buf.add_field("score", np.zeros(2, "f4"))
    buf.make_mutable("x")
    row = buf.add(x=1)
    assert buf.update(row, x=2, score=[1, 2]) == 1
    assert buf.get(row)["score"].tolist() == [1, 2]


def test_padding_takes_a_value_and_a_side():
    buf = rdb.Buffer(5, fields={"tokens": rdb.Field(shape=(None,)), "logp": rdb.Field(shape=(None,))})
    batch = buf.get(buf.extend(tokens=[[1], [2, 3, 4]], logp=[[0.5], [0.5, 0.5]]))
    assert batch.padded(-1, "left")["tokens"].tolist() == [[-1, -1, 1], [2, 3, 4]]
    by_name = batch.padded({"tokens": 9})
    assert (by_name["tokens"][0].tolist(), by_name["logp"][0].tolist()) == ([1, 9, 9], [0.5, 0])
    with pytest.raises(rdb.SchemaError, match="cannot hold the value"):
        batch.padded(0.5)
    with pytest.raises(ValueError, match="side is"):
        batch.padded(side="top")


PICTURES = np.zeros((2, 16, 20), np.uint8)


def _gains_an_agent(buf):
    for agents in ("a", "ab"):
        obs = dict.fromkeys(agents, PICTURES)
        buf.add(obs=obs, next_obs=obs, done=dict.fromkeys(agents, False))


def _adds_to_a_dict(buf):
    buf.add(obs={"camera": PICTURES})
    buf.add_field("obs/latent", np.zeros(3))


def _adds_to_a_dict_first(buf):
    buf.add_field("obs/latent", np.zeros(3))
    buf.add(obs={"camera": PICTURES})


def _adds_a_next_value(buf):
    buf.add(obs=PICTURES)
    buf.add_field("next_obs", PICTURES)


@pytest.mark.parametrize(
    "program", [_gains_an_agent, _adds_to_a_dict, _adds_to_a_dict_first, _adds_a_next_value]
)
@pytest.mark.parametrize("compress", [True, "video"])
def test_the_same_line_resumes_a_store_that_gained_a_field_under_a_declaration(program, compress, tmp_path):
    fields = {"obs": rdb.Field(compress=compress, stack_axis=0)}
    with rdb.Buffer(99, tmp_path / "run", fields=fields) as buf:
        program(buf)
        rows = len(buf)
        buf.select(buf.ids()).save(tmp_path / "subset")
    with rdb.Buffer(99, tmp_path / "merged", fields=fields) as buf:
        buf.merge(tmp_path / "run")
    for name in ("run", "subset", "merged"):
        with rdb.Buffer(99, tmp_path / name, fields=fields) as buf:
            program(buf)
            assert len(buf) == 2 * rows
        with pytest.raises(rdb.SchemaError, match="is declared as"):
            rdb.Buffer(99, tmp_path / name, fields={"obs": rdb.Field(compress="jpeg")})


@pytest.mark.parametrize("declared, made_mutable", [("obs", "obs/camera"), ("obs/camera", "obs")])
def test_make_mutable_before_the_first_row_keeps_what_was_declared(declared, made_mutable):
    buf = rdb.Buffer(9, fields={declared: rdb.Field(dtype="float16")})
    buf.make_mutable(made_mutable)
    buf.add(obs={"camera": 1.0})
    assert buf.fields["obs/camera"] == rdb.Field(shape=(), dtype="float16", mutable=True)


@pytest.mark.parametrize("name, role, lost", [("reward", "rew", "rew"), ("terminal", None, "done")])
def test_a_field_that_takes_anothers_meaning_says_so(name, role, lost, recwarn):
    def filled(**options):
        buf = rdb.Buffer(9, **options)
        buf.extend(rew=[1.0, 1.0], done=[False, True])
        return buf

    roles = {"reward" if role else "terminated": role}
    with pytest.warns(RuntimeWarning, match=f"not by '{lost}'.*roles={roles}"):
        filled().add_field(name, 0.0)
    buf = filled(roles=roles)
    buf.add_field(name, 0.0)
    buf.add_field("truncated", False)
    batch = buf.get([0], view=rdb.NStep(2, 0.5))
    assert (batch["rew"], batch.discount, len(recwarn)) == (1.5, 0, 0)

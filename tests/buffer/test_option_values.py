"""Every option refuses a value that it does not have, by name, and nothing changes."""

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import files, refused, steps

# By option, and then by call. `at` is a folder with the store `a` and the file `rows.npz`.
FLAGS = [
    ("save_on_close", lambda buf, at, **given: rdb.Buffer(9, at / "new", **given)),
    ("verify", lambda buf, at, **given: rdb.Buffer(9, at / "new", **given)),
    ("verify", lambda buf, at, **given: rdb.open(at / "a", readonly=True, **given)),
    ("readonly", lambda buf, at, **given: rdb.open(at / "a", **given)),
    ("replace", lambda buf, at, **given: buf.sample(2, **given)),
    ("replace", lambda buf, at, **given: buf.sample(2, mix="equal", **given)),
    ("replace", lambda buf, at, **given: buf.loader(2, **given)),
    ("gap", lambda buf, at, **given: buf.end_episode(**given)),
    ("pin", lambda buf, at, **given: buf.checkpoint(**given)),
    ("pin", lambda buf, at, **given: buf.checkpoint_async(**given)),
    ("pin", lambda buf, at, **given: buf.save(at / "new", **given)),
    ("overwrite", lambda buf, at, **given: buf.save(at / "new", **given)),
    ("overwrite", lambda buf, at, **given: rdb.export_to(buf, at / "rows.npz", **given)),
    ("save", lambda buf, at, **given: buf.close(**given)),
    *(
        (name, lambda buf, at, **given: rdb.import_from(at / "rows.npz", at / "new", **given))
        for name in ("standard_names", "add_next")
    ),
    *((name, lambda buf, at, **given: rdb.Field(**given)) for name in ("mutable", "shared", "compress")),
]
OTHERS = [
    ("checkpoint", lambda buf, at: rdb.Buffer(9, at / "a", checkpoint="latest")),
    ("checkpoint", lambda buf, at: rdb.open(at / "a", checkpoint=True)),
    ("stack_axis", lambda buf, at: rdb.Field(stack_axis=True)),
    ("stack_size", lambda buf, at: rdb.Field(stack_axis=0, stack_size=1.5)),
    ("shape", lambda buf, at: rdb.Field(shape=(True, 2))),
    ("alpha", lambda buf, at: rdb.Prioritized(alpha=np.ones(2))),
    ("beta", lambda buf, at: buf.sample(2, beta=np.complex64(1j))),
    ("strategy", lambda buf, at: rdb.Hindsight(max, strategy=np.array(["future"]))),
    ("fields", lambda buf, at: buf.epoch(2, fields=True)),
    ("agent", lambda buf, at: buf.loader(2, agent=1.5)),
    ("timeout", lambda buf, at: buf.wait_for_mirror("soon")),
    ("timeout", lambda buf, at: buf.wait_for_mirror(float("nan"))),
    ("max_episode_steps", lambda buf, at: rdb.import_from(at / "rows.npz", max_episode_steps=True)),
    ("format", lambda buf, at: rdb.import_from(at / "rows.npz", format=["npz"])),
    ("format", lambda buf, at: rdb.export_to(buf, at / "new.npz", format=["npz"])),
    ("exclude", lambda buf, at: rdb.export_to(buf, at / "new.npz", exclude=True)),
    ("env", lambda buf, at: rdb.export_to(buf, at / "new-v0", env=True)),
    ("dataset_id", lambda buf, at: rdb.export_to(buf, at / "new-v0", dataset_id=3)),
]


@pytest.fixture(scope="module")
def buf(tmp_path_factory):
    with rdb.Buffer(9, tmp_path_factory.mktemp("options") / "a") as buf:
        buf.extend(steps(0, 4), action=np.zeros(4))
        rdb.export_to(buf, buf.path.parent / "rows.npz")
        yield buf


def assert_refused(buf, name, call, **given):
    before = files(buf.path.parent)
    with refused(buf, (TypeError, ValueError), name):
        call(buf, buf.path.parent, **given)
    assert files(buf.path.parent) == before


@pytest.mark.parametrize(("name", "call"), FLAGS)
@pytest.mark.parametrize("value", ["no", 2])
def test_a_flag_is_true_or_false(buf, name, call, value):
    assert_refused(buf, f"{name} .*True.* False", call, **{name: value})


@pytest.mark.parametrize(("name", "call"), OTHERS)
def test_other_options_are_checked(buf, name, call):
    assert_refused(buf, name, call)


@pytest.mark.parametrize("no", [0, np.False_])
def test_a_flag_spelt_another_way_has_its_meaning(no, tmp_path):
    with rdb.Buffer(9, tmp_path, save_on_close=no) as buf:
        buf.extend(x=[1, 2])
        with pytest.raises(rdb.NotEnoughRows):
            buf.sample(3, replace=no)
    assert len(rdb.open(tmp_path, readonly=True)) == 0


def test_none_turns_a_flag_off(tmp_path):
    assert rdb.Field(mutable=None, shared=None) == rdb.Field(mutable=False, shared=False)
    assert rdb.Window(2, pad=None, cross_episodes=None) == rdb.Window(2, pad=False, cross_episodes=False)
    with rdb.Buffer(9, tmp_path, verify=None) as buf:
        buf.extend(x=[1, 2])
        buf.end_episode(gap=None)
        assert not buf.checkpoint(pin=None).pinned
        with pytest.raises(rdb.NotEnoughRows):
            buf.sample(3, replace=None)
    with pytest.raises(rdb.StoreError, match="overwrite"):
        rdb.Buffer(9).save(tmp_path, overwrite=None)
    with rdb.open(tmp_path, readonly=None, verify=None) as buf:
        assert not buf.readonly


def test_an_endless_timeout_waits(tmp_path):
    with rdb.Buffer(9, tmp_path / "a", mirror=tmp_path / "mirror") as buf:
        buf.checkpoint_async()
        buf.wait_for_mirror(float("inf"))
        assert buf.stats()["mirror_checkpoint"] == 1

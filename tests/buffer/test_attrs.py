"""Values that are stored once for an episode."""

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, disk_bytes, every_row, refused, steps

ATTRS = {"task": "pick <b>up</b>", "success": True, "goal": np.float32([1, 2]), "setup": {"seed": [1, None]}}


def attrs_of(buf):
    return [episode.attrs for episode in buf.episodes()]


def two_episodes(capacity=100, path=None):
    buf = rdb.Buffer(capacity, path, seed=0)
    buf.extend(steps(0, 3, terminated=True))
    buf.end_episode(attrs=ATTRS)
    buf.extend(steps(3, 5))
    return buf


def test_they_are_read_by_episode_and_by_row():
    buf = two_episodes()
    buf.annotate(4, task="place", success=False, goal=np.float32([3, 4]))
    buf.annotate(buf.episodes()[1], success=True)
    buf.extend(steps(5, 6))
    assert_same(attrs_of(buf), [ATTRS, {"task": "place", "success": True, "goal": np.float32([3, 4])}])
    for batch in (buf.get([5, 0]), buf.get([3, 1], view=rdb.Window(2))):
        assert batch.attrs["task"].tolist() == ["place", ATTRS["task"]]
        assert_same(batch.attrs["goal"], np.float32([[3, 4], [1, 2]]))
        assert batch.attrs["setup"].tolist() == [None, ATTRS["setup"]]
    drawn = buf.sample(50)
    assert ((drawn.attrs["task"] == "place") == (drawn.ids >= 3)).all()


def test_changing_what_was_given_or_read_changes_nothing():
    buf, notes = two_episodes(), ["first"]
    buf.annotate(3, notes=notes)
    notes.append("later")
    buf.episodes()[1].attrs["notes"].append("later")
    buf.get([3]).attrs["notes"][0].append("later")
    assert attrs_of(buf)[1] == {"notes": ["first"]}


def test_they_outlive_the_first_rows_and_reopening(tmp_path):
    with two_episodes(5, tmp_path) as buf:
        buf.checkpoint()
        buf.extend(steps(5, 7))
        buf.annotate(6, task="place")
    with rdb.open(tmp_path) as buf:
        assert_same(attrs_of(buf), [ATTRS, {"task": "place"}])
        buf.extend(steps(7, 30))
        assert attrs_of(buf) == [{"task": "place"}]
    with rdb.open(tmp_path, checkpoint=1) as buf:
        assert_same(attrs_of(buf), [ATTRS, {}])


def test_they_go_with_their_rows_into_a_copy_and_a_merge(tmp_path):
    buf, other = two_episodes(), two_episodes()
    buf.annotate(3, task="place")
    buf.remove([0])
    buf.save(tmp_path / "some", rows=4)
    other.merge(tmp_path / "some", partition="demos")
    assert_same([e.attrs for e in other.episodes("demos")], [ATTRS, {"task": "place"}])
    assert [(len(e), e.complete) for e in other.episodes("demos")] == [(2, False), (2, True)]


def test_annotating_changes_no_draw():
    plain, annotated = (rdb.Buffer(20, seed=0) for _ in range(2))
    for buf in (plain, annotated):
        buf.extend(steps(0, 30))
    annotated.annotate(25, task="place")
    for view in (None, rdb.Window(2, stride=3)):
        assert_same(annotated.sample(20, view=view).ids, plain.sample(20, view=view).ids)
    assert_same(every_row(annotated), every_row(plain))


def test_those_of_evicted_episodes_take_no_room(tmp_path):
    with rdb.Buffer(20, tmp_path, keep=1) as buf:
        for i in range(3000):
            buf.add(i=i, done=True)
            buf.end_episode(attrs={"text": f"{i:1000}"})
            if i % 100 == 99:
                buf.checkpoint()
        assert disk_bytes(tmp_path) < 1 << 20
        assert [int(attrs["text"]) for attrs in attrs_of(buf)] == list(range(2980, 3000))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda buf: buf.annotate(3, fine=1, policy=print), rdb.SchemaError, "attr 'policy'"),
        (lambda buf: buf.end_episode(attrs={"policy": print}), rdb.SchemaError, "attr 'policy'"),
        (lambda buf: buf.end_episode(attrs={1: 2}), rdb.SchemaError, "named by a str"),
        (lambda buf: buf.end_episode(attrs=["success"]), TypeError, "dict"),
        (lambda buf: buf.end_episode("other", attrs={"a": 1}), ValueError, "stream 'other'"),
        (lambda buf: buf.annotate([3, 99], fine=1), KeyError, "99"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    buf = two_episodes()
    with refused(buf, error, message):
        call(buf)
    assert attrs_of(buf)[1] == {} and not buf.episodes()[1].ended

"""Mutable fields."""

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import column, refused, steps


@pytest.fixture
def buf():
    mutable = rdb.Field(mutable=True)
    buf = rdb.Buffer(4, fields={"value": mutable, "state/h": mutable})
    buf.extend(value=np.zeros(6, np.int8), state={"h": np.zeros((6, 2)), "c": np.zeros(6)}, obs=np.arange(6))
    return buf


def test_update_skips_evicted_ids_and_counts_the_rest(buf):
    assert buf.update([0, 5, 1, 2], value=[1, 2, 3, 4]) == 2
    assert column(buf, "value") == [4, 0, 0, 2]


def test_the_last_value_wins_for_a_repeated_id(buf):
    buf.update([3, 3, 3], value=[1, 2, 3])
    assert column(buf, "value") == [0, 3, 0, 0]


def test_a_nested_field_is_updated_alone(buf):
    assert buf.update([2], state={"h": [[1, 2]]}) == 1
    assert buf.get([2])["state"]["h"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": [1, 2]}, r"(?s)obs.*mutable=True"),
        ({"state": {"c": [1, 2]}}, r"(?s)state/c.*mutable=True"),
        ({"missing": [1, 2]}, "missing"),
        ({"state": {"h": np.ones((3, 2))}}, "state/h"),
        ({"state": {"h": np.ones((2, 3))}}, "state/h"),
    ],
)
def test_a_bad_update_is_not_half_applied(buf, change, message):
    with refused(buf, rdb.SchemaError, message):
        buf.update([2, 3], value=[1, 1], **change)


def test_an_update_obeys_the_casting_rules(buf):
    with refused(buf, rdb.SchemaError, "value"):
        buf.update([2, 3], value=[1, 1000])


def test_fractional_ids_and_masks_are_not_ids(buf):
    for ids in ([2.5, 3.0], [True, False]):
        with refused(buf, (ValueError, TypeError), "ids"):
            buf.update(ids, value=[1, 1])


def test_windows_write_back_through_step_ids_and_padding_is_skipped():
    buf = rdb.Buffer(10, fields={"latent": rdb.Field(mutable=True)}, seed=0)
    buf.extend(steps(0, 5), latent=np.zeros((5, 2)))
    batch = buf.sample(5, replace=False, view=rdb.Window(3, pad=True))
    latent = np.where(batch.mask, batch["obs"] + 10, -1)[..., None] * np.ones(2)
    assert buf.update(batch.step_ids, latent=latent) == batch.mask.sum()
    assert column(buf, "latent") == [[step + 10] * 2 for step in range(5)]


@pytest.mark.parametrize("declared", [{}, {"stack_axis": 0}, {"compress": True}])
def test_equal_mutable_values_are_not_shared_between_rows(declared):
    buf = rdb.Buffer(5, fields={"obs": rdb.Field(mutable=True, **declared)})
    blank = np.zeros((3, 2, 2000), np.uint8)
    buf.extend(obs=blank, next_obs=blank)
    buf.update([1], obs=blank[:1] + 1)
    batch = buf.get([0, 1, 2])
    assert batch["obs"].max(axis=(1, 2)).tolist() == [0, 1, 0]
    assert not batch["next_obs"].any()


def test_an_update_leaves_older_checkpoints_alone(tmp_path, any_chunks):
    with rdb.Buffer(500, tmp_path, fields={"x": rdb.Field(mutable=True)}, keep=None) as buf:
        buf.extend(x=np.zeros(500, int))
        buf.checkpoint()
        for round_ in range(1, 12):
            buf.update(np.arange(0, 500, round_), x=np.full(len(range(0, 500, round_)), round_))
            buf.checkpoint()
    expected = np.zeros(500, int)
    for round_ in range(1, 12):
        expected[::round_] = round_
        with rdb.open(tmp_path, checkpoint=round_ + 1, readonly=True) as buf:
            assert column(buf, "x") == expected.tolist()

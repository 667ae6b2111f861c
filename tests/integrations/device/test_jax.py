from dataclasses import replace
from functools import partial
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb.integrations import torch as for_torch
from replaydb.integrations.jax import DeviceBuffer
from tests.integrations.device.drivers import EXAMPLE, steps
from tests.marks import jax_with_64_bits

VIEW = rdb.NStep(3, 0.5)


def step(t):
    obs = 1000.0 * jnp.arange(4)[:, None] + t
    return {"obs": obs, "reward": jnp.ones(4), "next_obs": obs + 1, "terminated": jnp.zeros(4, bool)}


def train(buf, state, key, count):
    def once(state, t):
        state = buf.extend(state, step(t))
        batch = buf.sample(state, jax.random.fold_in(key, t), 8, view=VIEW, beta=t / count)
        return buf.update_priorities(state, batch.ids, batch["reward"]) if buf.sampler else state, batch

    return jax.lax.scan(once, state, jnp.arange(count))


def assert_consistent(batch):
    np.testing.assert_array_equal(batch["obs"][..., 0], batch.ids // 4 + 1000 * (batch.ids % 4))
    np.testing.assert_array_equal(batch["next_obs"][..., 0] - batch["obs"][..., 0], batch.steps)


def test_scan_and_donation_need_no_transfer(tmp_path):
    key, (rows, beta) = jax.random.key(0), (step(30), 0.5)
    with jax.transfer_guard("disallow"):
        with DeviceBuffer(40, tmp_path, num_envs=4, sampler=rdb.Prioritized()) as buf:
            first = buf.init(EXAMPLE)
            state, batches = jax.jit(partial(train, buf, count=30), donate_argnums=0)(first, key)
            buf.checkpoint(state)
            with pytest.raises(rdb.StateError, match="was donated"):
                buf.checkpoint(first)
        with DeviceBuffer(40, tmp_path, num_envs=4) as buf:  # And outside jit.
            state = buf.end_episode(buf.extend(buf.init(EXAMPLE), rows, priority=2.0))
            batch = buf.sample(state, key, 8, view=VIEW, beta=beta)
            state = buf.update_priorities(state, batch.ids, batch.weights)
            can_sample = buf.can_sample(state, rdb.Window(4))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first))
    assert can_sample and batches.discount.shape == (30, 8)
    assert_consistent(batches)
    assert_consistent(batch)


def test_a_step_copies_nothing_of_the_rings_size():
    buf = DeviceBuffer(400_000, num_envs=4)
    state = jax.eval_shape(buf.init, EXAMPLE)
    compiled = (
        jax.jit(partial(train, buf, count=5), donate_argnums=0).lower(state, jax.random.key(0)).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 400_000


def test_vmap_runs_several_seeds(tmp_path):
    with DeviceBuffer(40, tmp_path, num_envs=4, sampler=rdb.Prioritized()) as buf:
        keys = jax.random.split(jax.random.key(0), 3)
        states, batches = jax.jit(jax.vmap(lambda key: train(buf, buf.init(EXAMPLE), key, 15)))(keys)
        assert_consistent(batches)
        assert len({ids.tobytes() for ids in batches.ids}) == 3
        with pytest.raises(ValueError, match="stack of states"):
            buf.checkpoint(states)
        with pytest.raises(rdb.StateError, match="outside jit"):
            jax.jit(buf.checkpoint)(jax.tree.map(lambda x: x[1], states))
        assert buf.checkpoint(jax.tree.map(lambda x: x[1], states)).rows == 40


@pytest.mark.parametrize("view", [None, VIEW, rdb.Window(2, pad=True, cross_episodes=True)])
@pytest.mark.parametrize("sampler", [None, rdb.Prioritized()])
def test_an_empty_state_gives_nothing_as_valid(sampler, view):
    buf = DeviceBuffer(40, num_envs=4, sampler=sampler)
    state = buf.init(EXAMPLE)
    batch = jax.jit(lambda state: buf.sample(state, jax.random.key(0), 5, view=view))(state)
    assert not buf.can_sample(state, view) and batch.ids.tolist() == [-1] * 5
    assert not any(np.any(own) for own in (batch.weights, batch.probabilities, batch.mask, *batch.values()))


def test_a_state_that_the_saved_rows_did_not_lead_to_is_refused(tmp_path):
    with DeviceBuffer(40, tmp_path, num_envs=4) as buf:
        early = buf.extend(buf.init(EXAMPLE), step(0))
        buf.checkpoint(buf.extend(early, step(1)))
        for state in (early, buf.extend(buf.extend(early, step(7)), step(8))):
            with pytest.raises(rdb.StateError, match="does not go on from the 2 that were saved"):
                buf.checkpoint(state)
        with pytest.raises(rdb.StateError, match="other settings"):
            buf.checkpoint(DeviceBuffer(80, num_envs=4).init(EXAMPLE))
        with pytest.raises(
            rdb.SchemaError, match=r"'obs' is float32\[2\] here, but float32\[1\] in the store"
        ):
            buf.init(EXAMPLE | {"obs": np.zeros(2, np.float32)})
        assert len(buf.checkpoints) == 1


def test_ids_go_on_past_32_bits(tmp_path):
    """As if it had run for days. The store has the true ids, and the state their low 31 bits."""
    with DeviceBuffer(40, tmp_path, num_envs=4, sampler=rdb.Prioritized()) as buf:
        state, count = buf.init(EXAMPLE), 0
        for goal in (2**29 - 5, 2**31 - 5, 2**32 - 8, 2**32 + 2**30):
            counters = np.array([goal * 4 % 40, 40, goal, 0]).astype(np.int32)
            state = replace(state, ring=replace(state.ring, counters=jnp.asarray(counters)))
            for t in range(10):
                state = buf.extend(state, steps(t, 4))
            count = goal + 10
            ids = np.arange(4 * count - 40, 4 * count)
            batch = buf.sample(state, jax.random.key(0), 999)
            assert set(batch.ids.tolist()) == set(ids % 2**31)
            state = buf.update_priorities(state, np.append(ids, ids - 40), np.arange(1.0, 81))
            buf.checkpoint(state)
            with rdb.open(tmp_path, readonly=True) as store:
                assert store.priorities(ids).tolist() == list(range(1, 41))
                np.testing.assert_array_equal(buf.get(buf.init(EXAMPLE), ids)["obs"], store.get(ids)["obs"])


@flax.struct.dataclass
class Seen:
    position: jax.Array
    goal: tuple


class Transition(NamedTuple):
    obs: Seen
    reward: jax.Array
    done: jax.Array


def test_rows_may_be_any_pytree_with_bfloat16(tmp_path):
    rows = Transition(
        Seen(jnp.full((2, 3), 1.7, jnp.bfloat16), (jnp.arange(2),)), jnp.ones(2), jnp.zeros(2, bool)
    )
    example = jax.tree.map(lambda x: x[0], rows)
    with DeviceBuffer(8, tmp_path, num_envs=2) as buf:
        params, key = buf.restore((jnp.zeros(2), jax.random.key(0)))
        buf.checkpoint(buf.extend(buf.init(example), rows), (params + 1, key))
    with DeviceBuffer(8, tmp_path, num_envs=2) as buf:
        again = Transition(**buf.get(buf.init(example), jnp.arange(2)))
        assert buf.restore((params, key))[0].tolist() == [1, 1]
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), again, rows))
    with rdb.open(tmp_path, readonly=True) as store:
        assert set(store.fields) == {"obs/position", "obs/goal/0", "reward", "done"}


def test_a_list_of_arrays_is_a_pytree_and_not_stacked():
    buf = DeviceBuffer(8, num_envs=2)
    state = buf.init({"obs": [jnp.zeros(()), jnp.zeros(())]})
    state = jax.jit(buf.extend)(state, {"obs": [jnp.array([1.0, 2]), jnp.array([3.0, 4])]})
    assert [own.tolist() for own in buf.get(state, np.arange(2))["obs"]] == [[1, 2], [3, 4]]


def test_a_store_goes_from_torch_to_jax_and_back(tmp_path):
    example = {"action": 0, "obs": jnp.zeros((), jnp.bfloat16)}
    with for_torch.DeviceBuffer(8, tmp_path, num_envs=2) as buf:
        buf.extend(obs=torch.ones(2).bfloat16(), action=torch.arange(2))
    with rdb.open(tmp_path) as plain, pytest.warns(UserWarning, match="device_buffer"):
        plain.extend(obs=[2.001, 2], action=[2, 3], stream=[0, 1])  # Finer than a bfloat16.
        plain.checkpoint()
    with DeviceBuffer(8, tmp_path, num_envs=2) as buf:
        rows = {"action": np.array([4, 5]), "obs": np.full(2, 3)}
        buf.checkpoint(buf.extend(buf.init(example), rows))
    with for_torch.DeviceBuffer(8, tmp_path, num_envs=2) as buf:
        batch = buf.get(torch.arange(6))
        assert batch["action"].dtype == torch.int64 and batch["action"].tolist() == list(range(6))
        assert batch["obs"].dtype == torch.bfloat16 and batch["obs"].tolist() == [1, 1, 2, 2, 3, 3]
        buf.extend(obs=torch.ones(2), action=torch.tensor([0, 2**40]))
    with DeviceBuffer(8, tmp_path, num_envs=2) as buf, pytest.raises(rdb.SchemaError, match=str(2**40)):
        buf.init(example)


def test_with_x64_ids_have_64_bits():
    with jax_with_64_bits():
        buf = DeviceBuffer(40, num_envs=4, sampler=rdb.Prioritized())
        _, batches = train(buf, buf.init(jax.tree.map(lambda x: x[0], step(0))), jax.random.key(0), 12)
        assert batches.ids.dtype == np.int64 and batches["reward"].dtype == np.float64
        assert_consistent(batches)


def test_a_batch_is_a_pytree_with_its_attributes():
    buf = rdb.Buffer(99, seed=0, sampler=rdb.Prioritized())
    for name in ("left", "right"):
        buf.extend(obs={"x": np.arange(9.0)}, reward=np.ones(9), partition=name, priority=np.arange(1, 10))
        buf.end_episode(0, name, attrs={"score": len(name), "task": name})
    batch = buf.sample(16, view=[rdb.Window(2), VIEW])
    for given in (batch, batch.jax()):
        back = jax.jit(lambda batch: batch)(given)
        for name in ("ids", "step_ids", "weights", "discount", "steps", "mask", "first", "partitions"):
            assert getattr(back, name).tolist() == getattr(batch, name).tolist()
        assert back["obs/x"].tolist() == batch["obs/x"].tolist()
        assert (
            back.attrs.keys() == {"score"} and back.attrs["score"].tolist() == batch.attrs["score"].tolist()
        )
    assert batch.ids.max() > 2**32
    assert jax.tree.map(lambda x: x[3:], jax.device_put(batch)).ids.tolist() == batch.ids[3:].tolist()
    joined = jax.tree.map(lambda *own: np.concatenate(own), batch, jax.device_put(batch))
    assert joined.ids.tolist() == batch.ids.tolist() * 2
    with pytest.raises(ValueError, match="ids do not fit JAX's 32 bits"):
        jax.jit(lambda batch: batch.ids)(batch)
    half = jax.tree.map(lambda x: x[:8], batch)
    assert half.partitions.tolist() == batch.partitions[:8].tolist() and half.discount.shape == (8, 2)
    each = jax.vmap(lambda row: (row.weights * row["reward"] * row.mask).sum())(batch)
    np.testing.assert_allclose(each, (batch.weights[:, None] * batch["reward"]).sum(1), rtol=1e-6)
    assert jax.tree.structure(batch) == jax.tree.structure(buf.sample(16, view=[rdb.Window(2), VIEW]))

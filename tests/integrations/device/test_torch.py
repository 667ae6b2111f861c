import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb.integrations.torch import DeviceBuffer
from tests.integrations.device.drivers import as_arrays, steps
from tests.interrupting import interrupted

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
VIEWS = [None, rdb.NStep(3, 0.9), [rdb.Window(2, before=1, stride=2), rdb.NStep(2, 0.9)]]


def step(t, device="cpu"):
    return {name: torch.as_tensor(value).to(device) for name, value in steps(t, 4, t % 5 == 4).items()}


def trainer(buf, view):
    def train(rows):
        buf.extend(rows)
        batch = buf.sample(16, view=view)
        if buf.sampler:
            buf.update_priorities(batch.ids, batch["obs"].reshape(16, -1)[:, -1] % 7)
        return batch, buf.can_sample(view)

    return train


def assert_same(batch, expected):
    found, expected = (as_arrays(each, lambda value: value.cpu().numpy()) for each in (batch, expected))
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("sampler", [None, rdb.Prioritized()])
def test_nothing_is_read_back_on_the_meta_device(sampler, view):
    buf = DeviceBuffer(40, num_envs=4, device="meta", sampler=sampler)
    batch, can_sample = trainer(buf, view)(step(0, "meta"))
    buf.extend(step(1, "meta"), skip=step(1, "meta")["terminated"])
    buf.end_episode()
    tensors = as_arrays(batch, lambda value: value) | as_arrays(
        buf.get(batch.ids, view=view), lambda value: value
    )
    assert all(value.is_meta and len(value) == 16 for value in tensors.values())
    assert can_sample.is_meta and buf.count(view).is_meta


@pytest.mark.parametrize(
    ("sampler", "view", "backend", "device"),
    [
        (None, VIEWS[0], "aot_eager", "cpu"),
        (rdb.Prioritized(), VIEWS[2], "aot_eager", "cpu"),
        (rdb.Prioritized(), VIEWS[1], "inductor", "cpu"),
        pytest.param(rdb.Prioritized(), VIEWS[1], "inductor", "cuda", marks=needs_gpu),
    ],
)
def test_it_compiles_whole_once_and_draws_as_it_does_uncompiled(sampler, view, backend, device):
    torch.compiler.reset()
    eager, other = (DeviceBuffer(40, num_envs=4, device=device, sampler=sampler, seed=3) for _ in range(2))
    compiled = torch.compile(trainer(other, view), fullgraph=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for t in range(25):
            (batch, can_sample), (expected, could) = (
                compiled(step(t, device)),
                trainer(eager, view)(step(t, device)),
            )
            assert can_sample == could
            assert_same(batch, expected)


def test_views_may_be_made_inside_a_compiled_function():
    torch.compiler.reset()
    buf = DeviceBuffer(40, num_envs=4, sampler=rdb.Prioritized())

    @torch.compile(fullgraph=True, backend="eager")
    def train(rows, beta):
        buf.extend(**rows, skip=rows["terminated"], priority=2.0)
        return buf.sample(8, view=[rdb.NStep(3, 0.5), rdb.Window(2, pad=True)], beta=beta).discount

    assert train(step(0), torch.tensor(0.5)).tolist() == [[0.5, 0]] * 8


def test_a_compiled_sample_learns_of_the_first_skip_after_it():
    torch.compiler.reset()
    buf = DeviceBuffer(40, num_envs=4, seed=0)
    buf.extend(step(0))

    @torch.compile(fullgraph=True, backend="eager")
    def train(rows):
        ids = buf.sample(200).ids
        buf.extend(rows, skip=torch.arange(4) == 0)
        return ids

    drawn = [train(step(t)) for t in range(1, 4)]
    assert set(drawn[-1].tolist()) == set(range(12)) - {4, 8}


@needs_gpu
def test_a_gpu_is_never_waited_for_and_a_graph_can_be_captured():
    eager, other = (
        DeviceBuffer(40, num_envs=4, device="cuda", sampler=rdb.Prioritized(), seed=3) for _ in range(2)
    )
    rows, graph = step(0, "cuda"), torch.cuda.CUDAGraph()
    trainer(eager, VIEWS[1])(rows)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer(other, VIEWS[1])(rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        batch, _ = trainer(other, VIEWS[1])(rows)
    for t in range(1, 25):
        for name, value in step(t, "cuda").items():
            rows[name].copy_(value)
        graph.replay()
        assert_same(batch, trainer(eager, VIEWS[1])(rows)[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_bfloat16_and_nesting_come_back_from_a_store(device, tmp_path):
    obs = torch.randn(3, 2, 5, device=device).bfloat16()
    with DeviceBuffer(10, tmp_path, num_envs=2, device=device) as buf:
        for t in range(2):
            rows = {
                "obs": {"policy": obs[t]},
                "next_obs": {"policy": obs[t + 1].float()},
                "reward": obs[t, :, 0],
            }
            buf.extend(pytest.importorskip("tensordict").TensorDict(rows, [2]) if t == 0 else rows)
    with DeviceBuffer(10, tmp_path, num_envs=2, device=device) as buf:
        batch = buf.get(torch.arange(2, device=device), view=rdb.NStep(2, 1))
    assert batch["obs/policy"].dtype == torch.bfloat16 and torch.equal(batch["obs/policy"], obs[0])
    assert torch.equal(batch["reward"], obs[:2, :, 0].float().sum(0))
    with rdb.open(tmp_path, readonly=True) as store:
        assert np.array_equal(store.get([0, 1])["obs/policy"], obs[0].float().cpu())


def test_gradients_and_inference_mode_stay_outside():
    buf = DeviceBuffer(8, num_envs=2, sampler=rdb.Prioritized())
    with torch.inference_mode():
        buf.extend(obs=torch.ones(2))
        buf.sample(2)
    buf.extend(obs=torch.ones(2, requires_grad=True) * 2)
    buf.update_priorities(buf.sample(2).ids, torch.ones(2, requires_grad=True))
    batch = buf.sample(64)
    assert set(batch["obs"].tolist()) == {1, 2} and not (
        batch["obs"].requires_grad or batch.weights.requires_grad
    )


def test_a_tensor_on_another_device_is_refused_and_numpy_is_uploaded():
    buf = DeviceBuffer(8, num_envs=4, device="meta")
    with pytest.raises(rdb.SchemaError, match="'obs' is on cpu, but the buffer is on meta"):
        buf.extend(step(0))
    with pytest.raises(rdb.NotEnoughRows):
        buf.sample(1)
    buf.extend(steps(0, 4))
    assert buf.sample(3)["obs"].is_meta
    with pytest.raises(ValueError, match="torch device"):
        DeviceBuffer(8, num_envs=4, device="gpu")


def test_a_dtype_that_no_store_has_and_several_betas_are_refused():
    buf = DeviceBuffer(8, num_envs=4)
    with pytest.raises(rdb.SchemaError, match="'obs' is bits8"):
        buf.extend(obs=torch.empty(4, dtype=torch.bits8))
    buf.extend(step(0))
    with pytest.raises(ValueError, match="beta is one number"):
        buf.sample(3, beta=torch.ones(3, 1))


def test_a_failed_checkpoint_loses_nothing_unsaid(tmp_path, caplog):
    with DeviceBuffer(40, tmp_path, num_envs=4) as buf:
        for t in range(30):
            buf.extend(step(t), skip=torch.arange(4) == t % 4)
            if t in (2, 3, 20, 29):
                with pytest.raises(rdb.SchemaError, match="function"):
                    buf.checkpoint({"t": lambda: 0})
            if t == 27:
                buf.checkpoint({"t": t})
    assert "(8 new rows)" in caplog.text
    with rdb.open(tmp_path, readonly=True) as store:
        assert store.ids().tolist() == [k for k in range(72, 112) if k % 4 != k // 4 % 4]


def test_closing_follows_the_rule_of_buffer(tmp_path, caplog):
    def opened():
        return DeviceBuffer(40, tmp_path, num_envs=4)

    with opened() as buf:
        buf.extend(step(0))
    with opened() as buf:  # Only sampled.
        buf.sample(4)
    with opened() as buf:
        assert len(buf) == 4 and len(buf.checkpoints) == 1
        progress = {"t": 1}
        assert not buf.track(progress=progress)
        buf.checkpoint()
        buf.extend(step(1))
    assert "(4 new rows)" in caplog.text
    with pytest.raises(rdb.StateError, match="closed"):
        buf.extend(step(1))
    buf, progress = opened(), {}
    assert buf.track(progress=progress) and progress == {"t": 1} and len(buf) == 4
    buf.extend(step(1))
    buf.close(save=True)
    with opened() as buf:
        assert len(buf) == 8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("through_numpy", [True, False])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64", "complex64", "float16", "bool"])
def test_unusual_dtypes_are_held_and_compared(dtype, through_numpy, device):
    values = torch.as_tensor((np.arange(-6, 6).reshape(4, 1, 3) % 60_001).astype(dtype)).to(device).conj()
    buf = DeviceBuffer(8, num_envs=1, device=device)
    buf._arrays.is_host &= through_numpy
    for before, after in ((0, 1), (1, 2), (3, 0)):
        buf.extend(obs=values[before], next_obs=values[after])
    batch = buf.get(torch.zeros(1, dtype=torch.int64, device=device), view=rdb.Window(3, pad=True))
    assert batch.mask.tolist() == [[True, True, False]]
    assert batch["obs"][0].tolist() == [*values[:2, 0].resolve_conj().tolist(), [0, 0, 0]]


@pytest.mark.parametrize("through_numpy", [True, False])
@pytest.mark.parametrize("call", ["extend", "update_priorities"])
@pytest.mark.parametrize("fields", [("obs", "reward", "next_obs"), ("obs", "reward")])
def test_ctrl_c_leaves_a_call_done_or_not_done(fields, call, through_numpy):
    rows = [{name: step(t)[name] for name in fields} for t in range(4)]
    arguments = (rows[3],) if call == "extend" else (torch.tensor([5, 9, 5]), torch.tensor([2.0, 3, 4]))

    def after(at):
        buf = DeviceBuffer(8, num_envs=4, sampler=rdb.Prioritized(), seed=0)
        buf._arrays.is_host = through_numpy
        for own in rows[:3]:
            buf.extend(own)
        was_stopped = interrupted(lambda: getattr(buf, call)(*arguments), at)
        ring = buf._ring
        parts = (*ring.blocks, ring.counters, ring.numbers, ring.coming, ring.priorities, ring.masses)
        return was_stopped, [part.tolist() for part in parts]

    untouched, done, seen = after(0)[1], after(-1)[1], []
    while (found := after(len(seen)))[0]:
        seen.append(found[1])
    assert untouched != done and done in seen
    assert all(state in (untouched, done) for state in seen)

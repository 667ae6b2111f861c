"""Holds both device buffers to `Buffer`: the same rows and ids give the same batch."""

import jax
import numpy as np
import pytest
import torch

import replaydb as rdb
from tests.integrations.device.drivers import Cuda, Jax, Torch, TorchAsOnAGpu, as_arrays

VIEWS = [
    None,
    rdb.NStep(3, 0.9),
    rdb.NStep(50, 0.5),
    rdb.Window(3),
    rdb.Window(3, pad=True, before=2),
    rdb.Window(2, stride=2, before=1),
    rdb.Window(3, cross_episodes=True, before=1),
    rdb.Window(9, cross_episodes=True, pad="edge", before=2),
    [rdb.Window(3, pad="edge", before=1), rdb.NStep(2, 0.9)],
    [rdb.NStep(2, 1.0), rdb.Window(2, pad=True)],
]


def standard(obs, after, reward, a, b, rng):
    return {"obs": obs, "next_obs": after, "reward": reward, "terminated": a, "truncated": b}


def nested(obs, after, reward, a, b, rng):
    """As TorchRL has it, with a large camera."""

    def seen(own):
        return {"state": own, "camera": np.repeat(own[:, :1].astype(np.uint8), 300, axis=1)}

    following = {"observation": seen(after), "reward": reward[:, None], "done": (a | b)[:, None]}
    return {"observation": seen(obs), "next": following | {"terminated": a[:, None]}}


def done_alone(obs, after, reward, a, b, rng):
    """With no next value, and several rewards."""
    rewards = np.stack([reward, -reward], axis=1).astype(np.int32)
    return {"obs": obs, "rewards": rewards, "dones": (a | b).astype(np.float32), "timeouts": b}


def discounted(obs, after, reward, a, b, rng):
    discount = np.where(a, 0, rng.choice([1, 0.5, np.nan], len(a))).astype(np.float32)
    return {"s": obs, "s2": after.astype(np.float16), "r": reward, "discount": discount, "is_first": b}


def numbered(obs, after, reward, a, b, rng):
    return {"obs": {0: obs, 1: obs}, "reward": reward, "episode_index": b.astype(np.int32), "mask": ~a}


SPELLINGS = {
    standard: None,
    nested: None,
    done_alone: None,
    discounted: {"reward": "r", "discount": "discount", "next": {"s": "s2"}},
    numbered: {"continues": "mask"},
}


class Run:
    def __init__(self, driver, spelling, seed, folder, views):
        self.rng, self.driver, self.spelling, self.folder = (
            np.random.default_rng(seed),
            driver,
            spelling,
            folder,
        )
        self.envs, self.skips = int(self.rng.integers(1, 6)), seed % 3 == 2
        self.capacity = self.envs * int(self.rng.integers(2, 12))
        self.options = {
            "sampler": rdb.Prioritized(0.7, 0.5) if seed % 2 else None,
            "roles": SPELLINGS[spelling],
        }
        self.views = [view for view in views if not (self.skips and getattr(view, "cross_episodes", False))]
        self.obs, self.added = self.fresh(), 0
        self.example = jax.tree.map(lambda value: value[0], self.rows())
        self.open()

    def open(self):
        self.device = self.driver(
            self.example,
            self.capacity,
            self.folder / "device",
            num_envs=self.envs,
            skips=self.skips,
            **self.options,
        )
        self.model = rdb.Buffer(self.capacity, self.folder / "model", **self.options)

    def fresh(self):
        return self.rng.integers(0, 200, (self.envs, 2)).astype(np.float32)

    def some(self, chance):
        return self.rng.random(self.envs) < chance

    def rows(self):
        obs, after, a, b = self.obs, self.fresh(), self.some(0.1), self.some(0.1)
        self.obs = np.where(
            (a | b | self.some(0.05))[:, None], self.fresh(), after
        )  # Some resets are silent.
        return self.spelling(
            obs, after, self.rng.integers(-9, 9, self.envs).astype(np.float32), a, b, self.rng
        )

    def extend(self):
        rows, options, skip = self.rows(), {}, self.some(0.2 * self.skips)
        if self.options["sampler"] and self.rng.random() < 0.3:
            options["priority"] = self.rng.random(self.envs, np.float32) + 0.1
        self.device.extend(rows, **options, **({"skip": skip} if self.skips else {}))
        self.end_streams(skip)
        ids = self.model.extend(rows, stream=np.arange(self.envs), **options)
        self.end_streams(skip)
        self.added += self.envs
        if self.skips:
            held = self.model.ids()
            self.model.remove(np.append(ids[skip], held[held < self.added - self.capacity]))

    def end_streams(self, mask):
        for stream in np.flatnonzero(mask):
            self.model.end_episode(stream)

    def end_episode(self):
        mask = self.some(0.5)
        self.device.end_episode(mask)
        self.end_streams(mask)

    def update(self):
        if self.options["sampler"]:
            ids = self.rng.integers(max(self.added - 2 * self.capacity, -1), self.added, 7)
            priorities = self.rng.random(7, np.float32) * 3
            self.device.update_priorities(ids, priorities)
            self.model.update_priorities(ids, priorities)

    def lap(self):
        for _ in range(self.capacity // self.envs + int(self.rng.integers(-1, 3))):
            self.extend()

    def checkpoint(self):
        (self.device.checkpoint_async if self.rng.random() < 0.5 else self.device.checkpoint)()

    def reopen(self):
        self.device.checkpoint()
        self.model.checkpoint()
        self.device.close()
        self.model.close()
        with (
            rdb.open(self.folder / "device", readonly=True) as store,
            rdb.open(self.folder / "model", readonly=True) as model,
        ):
            ids = model.ids()
            assert store.ids().tolist() == ids.tolist()
            assert store.step_numbers(ids).tolist() == model.step_numbers(ids).tolist()
            assert [
                (e.stream, e.ids.tolist(), e.ended, e.terminated, e.complete) for e in store.episodes()
            ] == [(e.stream, e.ids.tolist(), e.ended, e.terminated, e.complete) for e in model.episodes()]
            for view in VIEWS[:2] + VIEWS[7:8] if len(ids) else ():
                assert_alike(as_arrays(store.get(ids, view=view)), as_arrays(model.get(ids, view=view)))
            if self.options["sampler"]:
                assert store.priorities(ids).tolist() == model.priorities(ids).tolist()
        self.open()

    def check(self):
        view = self.views[self.rng.integers(len(self.views))]
        starts = [batch.ids for batch in self.model.epoch(999, view=view)] if self.model.count(view) else [[]]
        starts = np.sort(np.concatenate(starts)).astype(np.int64)
        assert int(self.device.count(view)) == len(starts)
        assert bool(self.device.can_sample(view)) == bool(len(starts))
        batch = self.device.sample(16, view=view)
        if not len(starts):
            assert (
                (batch[".ids"] == -1).all() and not batch[".weights"].any() and not np.any(batch.get(".mask"))
            )
            return
        assert np.isin(batch[".ids"], starts).all()
        expected, chances = as_arrays(self.model.get(batch[".ids"], view=view)), np.ones(len(starts))
        assert_alike(self.device.get(batch[".ids"], view), expected)
        if self.options["sampler"]:
            priorities = self.model.priorities(starts)
            assert (
                self.device.priorities(np.resize(starts, 60))[: len(starts)].tolist() == priorities.tolist()
            )
            chances = (priorities + 1e-6) ** 0.7
        own = (chances / chances.sum())[starts.searchsorted(batch[".ids"])]
        np.testing.assert_allclose(batch[".probabilities"], own, rtol=1e-5)
        np.testing.assert_allclose(batch[".weights"], (own.min() / own) ** 0.5, rtol=1e-5)
        assert_alike(batch, expected)


def assert_alike(found, expected):
    assert found.keys() == expected.keys() - {".alive"}
    for name in found.keys() - {".weights", ".probabilities"}:
        assert found[name].shape == expected[name].shape, name
        assert found[name].dtype == expected[name].dtype or expected[name].dtype == np.int64, name
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, atol=1e-5, err_msg=name)


def play(driver, spelling, seed, folder, views, moves):
    run = Run(driver, spelling, seed, folder, views)
    run.extend()
    kinds = [run.extend] * 6 + [run.update, run.update, run.end_episode, run.lap, run.checkpoint, run.reopen]
    for _ in range(moves):
        kinds[run.rng.integers(len(kinds))]()
        run.check()
    run.reopen()
    run.device.close()
    run.model.close()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_torch_agrees_with_buffer(spelling, seed, tmp_path):
    seed += 6 * list(SPELLINGS).index(spelling)
    play(Torch if seed % 4 < 2 else TorchAsOnAGpu, spelling, seed, tmp_path, VIEWS, 60)


@pytest.mark.parametrize(("seed", "spelling"), list(enumerate([*SPELLINGS, standard])))
def test_jax_agrees_with_buffer(spelling, seed, tmp_path):
    views = [VIEWS[k % len(VIEWS)] for k in (seed, seed + 5)]  # Each is compiled.
    play(Jax, spelling, seed, tmp_path, views, 50)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("seed", "spelling"), list(enumerate([*SPELLINGS, standard])))
def test_torch_agrees_with_buffer_on_a_gpu(spelling, seed, tmp_path):
    play(Cuda, spelling, seed, tmp_path, VIEWS, 60)

"""The recipes and the extensions in the docs give the right values, by slow loops over what they wrote."""

import re
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

import replaydb as rdb

DOCS = Path(__file__).parents[1] / "docs"


class Step:
    """A row as it was written, with plain lists for its episode and its stream."""

    def __init__(self, row_id, fields, episode, stream):
        self.id, self.fields, self.episode, self.stream = row_id, fields, episode, stream
        self.number, self.place = len(episode), len(stream)
        episode.append(self)
        stream.append(self)

    def __getitem__(self, name):
        return self.fields[name]

    def at(self, offset):
        return self.episode[self.number + offset] if 0 <= self.number + offset < len(self.episode) else None

    def nearest(self, offset):
        return self.episode[min(max(self.number + offset, 0), len(self.episode) - 1)]

    def n_step(self, n, gamma):
        """The return, the discount, and the last step taken."""
        taken = self.episode[self.number : self.number + n]
        total = sum(gamma**k * step["reward"] for k, step in enumerate(taken))
        return total, 0 if taken[-1].fields.get("terminated") else gamma ** len(taken), taken[-1]


def row_of(rows, index):
    return {name: row_of(v, index) if isinstance(v, dict) else v[index] for name, v in rows.items()}


class Recorder:
    """A seeded buffer that also keeps each row as a `Step`."""

    def __init__(self, buffer):
        self.buffer, self.written = buffer, {}
        self._episodes, self._streams = defaultdict(list), defaultdict(list)
        buffer.reseed(0)

    def __getattr__(self, name):
        return getattr(self.buffer, name)

    def add(self, **row):
        self._note(self.buffer.add(**row), row, 0)

    def extend(self, stream=0, **rows):
        ids = self.buffer.extend(stream=stream, **rows).tolist()
        for index, name in enumerate(np.broadcast_to(stream, len(ids)).tolist()):
            self._note(ids[index], row_of(rows, index), name)

    def end_episode(self):
        self.buffer.end_episode()
        del self._episodes[0]

    def _note(self, row_id, row, stream):
        self.written[row_id] = Step(row_id, row, self._episodes[stream], self._streams[stream])
        if row.get("terminated") or row.get("truncated"):
            del self._episodes[stream]

    def drawn(self, batch):
        return [self.written[row_id] for row_id in batch.ids.tolist()]


def run_section(title, page="recipes.md"):
    """Runs a page's opening code and one of its sections, and returns their variables."""
    opening, *sections = (DOCS / page).read_text().split("\n## ")
    [section] = [section for section in sections if section.startswith(title + "\n")]
    variables = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", opening + section, re.DOTALL)), variables)
    return SimpleNamespace(**variables)


@pytest.fixture
def run(monkeypatch):
    real = rdb.Buffer
    monkeypatch.setattr(rdb, "Buffer", lambda *args, **options: Recorder(real(*args, **options)))
    return run_section


@pytest.fixture
def run_plain(monkeypatch):
    """With buffers that are only seeded."""
    monkeypatch.setattr(rdb, "Buffer", partial(rdb.Buffer, seed=0))
    return run_section


def assert_drawn_by(chances, drawn):
    seen = Counter(drawn)
    assert set(seen) <= {key for key, chance in chances.items() if chance}
    keys = [key for key in chances if chances[key]]
    assert chisquare([seen[key] for key in keys], [chances[key] * len(drawn) for key in keys]).pvalue > 1e-4


def test_spr(run):
    r = run("SPR")
    everything = r.buf.get(r.buf.ids(), view=r.view)
    for batch in (r.batch, everything):
        for i, step in enumerate(r.buf.drawn(batch)):
            assert_array_equal(batch["obs"][i], [step.nearest(k)["obs"] for k in range(6)])
            assert_array_equal(batch["action"][i], [step.nearest(k)["action"] for k in range(5)])
            assert_array_equal(batch.masks["obs"][i], [step.at(k) is not None for k in range(6)])
            assert_array_equal(batch["next_obs"][i], step.n_step(10, 0.99)[2]["next_obs"])
    for i, step in enumerate(r.buf.drawn(r.batch)):
        total, discount, _ = step.n_step(10, 0.99)
        assert_allclose(r.target[i], total + discount * r.next_value[i], rtol=1e-5)
    assert not r.batch.masks["obs"].all() and (r.batch.discount == 0).any()


def test_r2d2(run):
    r = run("R2D2")
    priorities, losses, cases = {}, [], set()
    for i, start in enumerate(r.buf.drawn(r.batch)):
        steps = [start.at(k) for k in range(-40, 85)]
        assert_array_equal(r.batch.mask[i], [step is not None for step in steps])
        assert_array_equal(r.batch["obs"][i], [step["obs"] if step else np.zeros(8) for step in steps])
        assert_array_equal(r.state[i], next(step for step in steps if step)["state"])
        errors = []
        for t in range(40, 120):
            if steps[t] is None:
                break
            total, discount, last = steps[t].n_step(5, 0.997)
            cases.add("terminated" if discount == 0 else "goes on" if last.at(1) else "newest")
            if discount == 0:
                errors.append(abs(total - r.value[i, t]))
            elif last.at(1):
                errors.append(abs(total + discount * r.target_value[i, t + 5] - r.value[i, t]))
        priorities[start.id] = 0.9 * max(errors) + 0.1 * np.mean(errors) if errors else 0
        losses.append(sum(error**2 for error in errors))
    assert cases == {"terminated", "goes on", "newest"} and not r.batch.mask[:, 0].all()
    assert_allclose(r.loss, np.mean(losses), rtol=1e-5)
    assert_allclose(r.buf.priorities(list(priorities)), list(priorities.values()), rtol=1e-5)

    starts = [step.id for step in r.buf.written.values() if step.number % 40 == 0]
    masses = {row_id: (priorities.get(row_id, 1) + 1e-6) ** 0.9 for row_id in starts}
    batch = r.buf.sample(5000, view=r.view, fields=[])
    chances = np.array([masses[row_id] for row_id in batch.ids.tolist()]) / sum(masses.values())
    assert_allclose(batch.probabilities, chances, rtol=1e-5)
    assert_allclose(batch.weights, (chances / chances.min()) ** -0.6, rtol=1e-4)


def test_dreamer_windows_and_latents(run):
    r = run("DreamerV3")
    latents = {row_id: step["latent"] for row_id, step in r.buf.written.items()}
    for i, start in enumerate(r.buf.drawn(r.batch)):
        steps = start.stream[start.place + 1 : start.place + 65]
        assert_array_equal(r.start[i], start["latent"])
        assert_array_equal(r.image[i], [step["image"] for step in steps])
        assert_array_equal(r.reset[i], [step.number == 0 for step in steps])
        assert_array_equal(r.previous_action[i], [step.stream[step.place - 1]["action"] for step in steps])
        latents |= {step.id: r.latent[i, t] for t, step in enumerate(steps)}
    assert r.reset.any()
    assert_array_equal(r.buf.get(list(latents), fields="latent")["latent"], list(latents.values()))


def test_dreamer_trains_on_new_windows_first_and_then_on_any(run):
    r = run("DreamerV3")

    def starts(stride):
        steps = r.buf.written.values()
        return [s.id for s in steps if s.place + 65 <= len(s.stream) and s.number % stride == 0]

    old = starts(65)
    assert 0 < len(old) < 16 and r.batch.ids[: len(old)].tolist() == old
    assert set(r.mixed.ids.tolist()) <= set(old)
    rows = {name: np.stack([value] * 4) for name, value in r.buf.written[0].fields.items()}
    for _ in range(130):
        r.buf.extend(**rows | {"terminated": np.zeros(4, bool)}, stream=np.arange(4))
    new = [row_id for row_id in starts(65) if row_id not in old]
    assert r.draw(3).ids.tolist() + r.draw(len(new) - 3).ids.tolist() == new
    rest = r.draw(16).ids.tolist()
    assert set(rest) <= set(starts(1)) and not set(rest) <= set(starts(65))


def test_qmix(run):
    r = run("QMIX")
    starts, errors = r.buf.drawn(r.batch), []
    assert len({start.id for start in starts}) == 32
    assert {start.episode[-1]["terminated"] for start in starts} == {True, False}
    assert r.batch.mask.shape == (32, max(len(start.episode) for start in starts))
    for i, start in enumerate(starts):
        assert r.batch.step_ids[i][r.batch.mask[i]].tolist() == [step.id for step in start.episode]
        for t, step in enumerate(start.episode):
            for name in ("agents", "state", "available"):
                assert_array_equal(r.batch["obs"][name][i, t], step["obs"][name])
                assert_array_equal(r.batch["next_obs"][name][i, t], step["next_obs"][name])
            future = 0 if step["terminated"] else 0.99 * r.next_value[i, t]
            errors.append(step["reward"] + future - r.value[i, t])
    assert_allclose(r.loss, np.mean(np.square(errors)), rtol=1e-5)


def test_diffusion_policy(run):
    r = run("Diffusion Policy")
    expected = {}  # Slide 16 steps along each episode, padded by 1 in front and 7 behind.
    for episode in (step.episode for step in r.buf.written.values() if step.number == 0):
        padded = [episode[0], *episode, *[episode[-1]] * 7]
        expected |= {padded[k + 1].id: padded[k : k + 16] for k in range(len(padded) - 15)}
    epoch = r.buf.epoch(64, view=rdb.Window(8), fields=[])
    assert sorted(row_id for batch in epoch for row_id in batch.ids.tolist()) == sorted(expected)
    assert len(r.batch.ids) == len(expected) % 64
    for batch in (r.batch, r.buf.get(list(expected), view=r.view)):
        for i, row_id in enumerate(batch.ids.tolist()):
            assert_array_equal(batch["action"][i], [step["action"] for step in expected[row_id]])
            for name in ("image", "position"):
                assert_array_equal(
                    batch["obs"][name][i], [step["obs"][name] for step in expected[row_id][:2]]
                )


def test_return_to_go(run):
    r = run("Return-to-go")
    for i, start in enumerate(r.buf.drawn(r.batch)):
        steps = [start.at(k) for k in range(20)]
        to_go = [sum(s["reward"] for s in step.episode[step.number :]) if step else 0 for step in steps]
        assert_allclose(r.return_to_go[i], to_go, rtol=1e-5)
        assert_array_equal(r.attention_mask[i], [step is not None for step in steps])
        assert_array_equal(r.timesteps[i], [step.number if step else 0 for step in steps])
    assert not r.attention_mask.all()


def test_rewards_as_columns(run):
    r = run("Rewards of shape (B, 1)")
    for i, step in enumerate(r.buf.drawn(r.batch)):
        total, discount, last = step.n_step(3, 0.99)
        assert_allclose(r.target[i], total + discount * r.next_value[i], rtol=1e-5)
        assert_array_equal(r.batch["next_obs"][i], last["next_obs"])


def newest_of_three(ids):
    """Each id's chance, by counting every triple."""
    wins = Counter(max(a, b, c) for a in ids for b in ids for c in ids)
    return {row_id: count / len(ids) ** 3 for row_id, count in wins.items()}


def test_the_sampler_reports_its_true_chances(run):
    r = run("A sampler", "extending.md")
    chances = newest_of_three([step.id for step in r.buf.written.values() if step.at(3)])
    expected = np.array([chances[row_id] for row_id in r.batch.ids.tolist()])
    assert_allclose(r.batch.probabilities, expected)
    assert_allclose(r.batch.weights, expected.min() / expected, rtol=1e-5)
    batch = r.buf.sample(200_000, view=rdb.Window(4), sampler=r.NewestOf(3), fields=[])
    assert_drawn_by(chances, batch.ids.tolist())


def test_the_sampler_in_a_mixture(run):
    r = run("A sampler", "extending.md")
    alone = newest_of_three(list(r.buf.written))
    chances = {row_id: chance / 4 + 3 / 4 / len(alone) for row_id, chance in alone.items()}
    assert_allclose(r.mixed.probabilities, [chances[row_id] for row_id in r.mixed.ids.tolist()])
    batch = r.buf.sample(40_000, sampler=rdb.Mixture({r.NewestOf(3): 1, rdb.Uniform(): 3}), fields=[])
    assert_drawn_by(chances, batch.ids.tolist())


@pytest.mark.parametrize("row_id", [0, 20, 28, 29, 31, 49])
def test_goals_have_the_distribution_of_ogbench(run, row_id):
    r = run("A view", "extending.md")
    step, written = r.buf.written[row_id], r.buf.written
    value, actor = Counter({other: 0.3 / len(written) for other in written}), Counter()
    value[row_id] += 0.2
    for ahead in range(1, 4000):
        value[step.nearest(ahead).id] += 0.5 * 0.01 * 0.99 ** (ahead - 1)
    later = step.episode[step.number + 1 :] or [step]
    for neighbours in zip(later, later[1:] or later, strict=False):  # Each stretch rounds to either end.
        for end in neighbours:
            actor[end.id] += 0.5 / max(len(later) - 1, 1)

    batch = r.buf.get(np.full(20_000, row_id), view=r.Goals())
    by_obs = {other["obs"].tobytes(): other.id for other in written.values()}
    value_ids, actor_ids = ([by_obs[obs.tobytes()] for obs in batch[n]] for n in ("value_goal", "actor_goal"))
    assert_drawn_by(value, value_ids)
    if len(later) == 1:
        assert set(actor_ids) == {later[0].id}
    else:
        assert_drawn_by(actor, actor_ids)
    assert batch["reward"].tolist() == [0 if goal == row_id else -1 for goal in value_ids]
    assert batch["mask"].tolist() == [0 if goal == row_id else 1 for goal in value_ids]


def test_goals_are_stacked_like_the_observations(run):
    r = run("A view", "extending.md")
    by_obs = {step["obs"].tobytes(): step for step in r.buf.written.values()}
    for i, step in enumerate(r.buf.drawn(r.stacked)):
        goal = by_obs[r.stacked["value_goal"][i, -1].tobytes()]
        assert_array_equal(r.stacked["value_goal"][i], [goal.nearest(k)["obs"] for k in (-2, -1, 0)])
        assert_array_equal(r.stacked["obs"][i], [step.nearest(k)["obs"] for k in (-2, -1, 0)])
        assert r.stacked["reward"][i] == (0 if goal is step else -1)


def test_continual_rl(run_plain):
    r = run_plain("Continual RL")
    assert r.buf.episode_table()["complete"].all() and 1980 <= len(r.buf) <= 2000
    assert len(r.episodes_by_task) == 4 and chisquare(r.episodes_by_task).pvalue > 1e-4
    assert set(r.new.attrs["task"]) == {3} and r.replayed["obs"].shape == (16, 10, 8)


def test_stale_llm_rollouts(run_plain):
    r = run_plain("Stale LLM rollouts")
    assert {episode.attrs["version"] for episode in r.buf.episodes()} == {7, 8, 9}
    assert all(set(r.buf.get(episode.ids)["reward"]) == {0, 1} for episode in r.buf.episodes())
    assert r.advantage.shape == (4, 4) and (r.advantage != 0).all() and set(r.lag) <= {0, 1, 2}
    for padded, tokens in zip(r.batch["tokens"][0], r.buf.get(r.batch.step_ids[0])["tokens"], strict=True):
        assert padded.tolist() == [-100] * (len(padded) - len(tokens)) + tokens.tolist()


def test_filtering_demonstrations(run_plain):
    r = run_plain("Filtering demonstrations")
    good = [e for k, e in enumerate(r.buf.episodes()) if k % 5 and k != 1 and len(e) < 50]
    assert sorted([*r.train.ids(), *r.held_out.ids()]) == [i for episode in good for i in episode.ids]
    assert len(r.held_out.episodes()) == round(0.2 * len(good))
    assert_allclose(r.stats["q99"], np.quantile(r.buf.get(r.train.ids())["action"], 0.99, axis=0))
    assert np.isin(r.batch.ids, r.train.ids()).all() and r.action.shape == (64, 8, 2)
    sizes = np.abs(r.batch["action"]).max(axis=2)
    assert (sizes[:, 0] > 0.5).all() and not (sizes > 0.5).all()

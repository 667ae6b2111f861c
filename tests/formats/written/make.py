"""Has libraries that are too heavy for the tests write small files, and says what each reads from them.

Run `python make.py NAME ...` where that library is installed. The files here are from tensorflow-datasets
4.9.10, imitation 1.0.1, d3rlpy 2.8.1 and 1.1.1, dopamine-rl 4.1.2 and ogbench 1.2.2.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
LENGTHS, TERMINATED = (4, 2, 5), (True, False, True)


def episodes():
    """Observations have a row more than actions and rewards."""
    rng = np.random.default_rng(0)
    for n, terminated in zip(LENGTHS, TERMINATED):  # noqa: B905  d3rlpy 1 needs Python 3.9.
        yield rng.random((n + 1, 3), "f4"), rng.random((n, 2), "f4"), rng.random(n, "f4"), terminated


def flat():
    obs, actions, rewards, _ = zip(*episodes())  # noqa: B905
    ends, terminals = np.zeros((2, sum(LENGTHS)), "f4")
    ends[np.cumsum(LENGTHS) - 1], terminals[np.cumsum(LENGTHS) - 1] = 1, TERMINATED
    return np.vstack([own[:-1] for own in obs]), np.vstack(actions), np.hstack(rewards), terminals, ends


def expect(name, read, **more):
    """`read` has a dict of arrays for each episode."""
    arrays = {key: np.concatenate([episode[key] for episode in read]) for key in read[0]}
    lengths = [len(episode["action"]) for episode in read]
    np.savez_compressed(HERE / f"{name}.expected.npz", lengths=lengths, **arrays, **more)


def rlds():
    """What is expected is what it was given, since its reader fails on some of these features."""
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    f, rng, given = tfds.features, np.random.default_rng(0), {}
    ramp = np.add.outer(np.arange(16), np.arange(24))[..., None] * 3

    class Arm(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            observation = {
                "jpeg": f.Image(shape=(16, 24, 3), encoding_format="jpeg"),
                "grey_jpeg": f.Image(shape=(16, 24, 1), encoding_format="jpeg"),
                "png": f.Image(shape=(16, 24, 3), encoding_format="png"),
                "rgba": f.Image(shape=(2, 3, 4)),
                "depth": f.Image(shape=(2, 3, 1), dtype=np.uint16),
                "float_depth": f.Image(shape=(2, 3, 1), dtype=np.float32),
                "any_size": f.Image(),
                "state": f.Tensor(shape=(2, 2), dtype=np.float64),
                "packed": f.Tensor(shape=(3,), dtype=np.float64, encoding="zlib"),
                "raw": f.Tensor(shape=(2,), dtype=np.int16, encoding="bytes"),
                "cloud": f.Tensor(shape=(None, None), dtype=np.float32, encoding="zlib"),
                "contacts": f.Sequence(f.Tensor(shape=(2,), dtype=np.float32)),
                "fingers": f.Sequence(np.uint8, length=3),
                "label": f.ClassLabel(names=["open", "shut"]),
                "clock": np.uint64,
                "words": f.Tensor(shape=(2,), dtype=np.str_),
            }
            step = {"observation": observation, "action": f.Tensor(shape=(2,), dtype=np.float32)}
            step |= {"reward": np.float32, "discount": np.float32, "language_instruction": f.Text()}
            step |= dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_)
            metadata = {"episode_id": np.int32, "file_path": f.Text(), "success": np.bool_}
            features = f.FeaturesDict(
                {"steps": f.Dataset(step), "episode_metadata": metadata, "agent": np.int64}
            )
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {"train": self._generate_examples((0, 1)), "val": self._generate_examples((2,))}

        def _generate_examples(self, numbers):
            for k in numbers:
                steps = [self.step(k, t) for t in range(LENGTHS[k])]
                given[k] = steps
                metadata = {"episode_id": k, "file_path": f"démo_{k}", "success": TERMINATED[k]}
                yield k, {"steps": steps, "episode_metadata": metadata, "agent": 7}

        def step(self, k, t):
            image, last = (ramp + [9 * t, 40 * k, 90]).astype("u1"), t == LENGTHS[k] - 1  # noqa: RUF005
            observation = {
                "jpeg": image,
                "grey_jpeg": image[..., :1],
                "png": image,
                "any_size": image[: t + 1, : k + 2],
                "rgba": rng.integers(256, size=(2, 3, 4), dtype="u1"),
                "depth": rng.integers(65536, size=(2, 3, 1), dtype="u2"),
                "float_depth": rng.random((2, 3, 1), "f4"),
                "state": rng.random((2, 2)),
                "packed": rng.random(3),
                "raw": np.array([-t, k], "i2"),
                "cloud": rng.random((t + 1, k + 1), "f4"),
                "contacts": rng.random((t % 3, 2), "f4"),
                "fingers": [t, k, 200],
                "label": t % 2,
                "clock": 2**63 + t,
                "words": ["a", str(t)],
            }
            step = {"observation": observation, "action": rng.random(2, "f4"), "reward": t, "discount": 1}
            step |= {"is_first": t == 0, "is_last": last, "is_terminal": last and TERMINATED[k]}
            return step | {"language_instruction": f"pick up block {k}"}

    with tempfile.TemporaryDirectory() as folder:
        builder = Arm(data_dir=folder)
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        shutil.copytree(builder.data_dir, HERE / "rlds", dirs_exist_ok=True)
    (HERE / "rlds.expected.pkl").write_bytes(pickle.dumps(given, 4))


def imitation():
    from imitation.data import serialize, types

    def trajectory(obs, acts, rews, terminal):
        infos = np.array([{"t": t, "pose": acts[t], "gain": rews[t]} for t in range(len(acts))])
        return types.TrajectoryWithRew(obs, acts, infos, terminal, rews)

    trajectories = [trajectory(*episode) for episode in episodes()]
    serialize.save(HERE / "imitation", trajectories)
    (HERE / "imitation.pkl").write_bytes(pickle.dumps(trajectories))  # As its first versions saved them.
    read = serialize.load(HERE / "imitation")
    rows = [
        {"obs": own.obs[:-1], "next_obs": own.obs[1:], "action": own.acts, "reward": own.rews} for own in read
    ]
    expect("imitation", rows, terminated=[own.terminal for own in read])


def d3rlpy2():
    from d3rlpy.dataset import Episode, MDPDataset, load

    obs, actions, rewards, terminals, ends = flat()
    for name, seen in (("d3rlpy2", obs), ("d3rlpy2_tuple", [obs, obs[:, :1] + 1])):
        with open(HERE / f"{name}.h5", "w+b") as file:
            MDPDataset(seen, actions, rewards, terminals, ends - terminals).dump(file)
    with open(HERE / "d3rlpy2.h5", "rb") as file:
        read = load(Episode, file)
    rows = [{"obs": own.observations, "action": own.actions, "reward": own.rewards[:, 0]} for own in read]
    expect("d3rlpy2", rows, terminated=[own.terminated for own in read])


def d3rlpy1():
    from d3rlpy.dataset import MDPDataset

    MDPDataset(*flat()).dump(str(HERE / "d3rlpy1.h5"))
    read = MDPDataset.load(str(HERE / "d3rlpy1.h5")).episodes
    rows = [{"obs": own.observations, "action": own.actions, "reward": own.rewards} for own in read]
    expect("d3rlpy1", rows, terminated=[bool(own.terminal) for own in read])


def ogbench():
    """It has no writer: its scripts call `savez_compressed`."""
    from ogbench.utils import load_dataset

    obs, actions, _, _, ends = flat()
    np.savez_compressed(
        HERE / "ogbench.npz", observations=obs, actions=actions, terminals=ends > 0, qpos=obs + 1
    )
    read = load_dataset(HERE / "ogbench.npz", add_info=True)
    names = {"obs": "observations", "next_obs": "next_observations", "action": "actions", "qpos": "qpos"}
    ends = np.flatnonzero(read["terminals"]) + 1
    rows = [{key: read[name][i:j] for key, name in names.items()} for i, j in zip([0, *ends], ends)]  # noqa: B905
    expect("ogbench", rows, terminated=[False] * len(rows))


def game():
    """Frames that are filled with the step's number, from 1."""
    step = 0
    for n, terminated in zip(LENGTHS * 2, TERMINATED * 2):  # noqa: B905
        for t in range(n):
            step += 1
            yield np.full((4, 4), step, "u1"), step % 3, step / 2, terminated and t == n - 1, t == n - 1


def dopamine():
    """Checkpoint 0 is part-filled. 1 has wrapped into the zeros before an episode, and 2 into its frames."""
    from dopamine.tf.replay_memory.circular_replay_buffer import OutOfGraphReplayBuffer

    (HERE / "dopamine").mkdir(exist_ok=True)
    buffer = OutOfGraphReplayBuffer((4, 4), 4, 23, 2, update_horizon=2)
    for step, (*row, end) in enumerate(game(), 1):
        buffer.add(*row, episode_end=end)
        if step in (8, 12, 22):
            number = (8, 12, 22).index(step)
            buffer.save(str(HERE / "dopamine"), number)
            valid = [i for i in range(23) if buffer.is_valid_transition(i)]
            state, action = buffer.sample_transition_batch(len(valid), valid)[:2]
            np.savez_compressed(HERE / f"dopamine{number}.expected.npz", state=state, action=action)


def dopamine_jax():
    from dopamine.jax import checkpointers
    from dopamine.jax.replay_memory import accumulator, elements, replay_buffer, samplers
    from etils import epath

    for name, compress in (("dopamine_jax", True), ("dopamine_jax_plain", False)):
        steps, sampler = (
            accumulator.TransitionAccumulator(2, 1, 0.99),
            samplers.UniformSamplingDistribution(0),
        )
        buffer = replay_buffer.ReplayBuffer(steps, sampler, batch_size=2, max_capacity=14, compress=compress)
        for row in game():
            buffer.add(elements.TransitionElement(*row))
        checkpointers.CheckpointHandler().save(epath.Path(HERE / name / "3" / "replay"), buffer)
    keys = {
        "obs": "state",
        "next_obs": "next_state",
        "action": "action",
        "reward": "reward",
        "terminated": "is_terminal",
    }
    rows = {key: [getattr(own, name) for own in buffer._memory.values()] for key, name in keys.items()}
    np.savez_compressed(HERE / "dopamine_jax.expected.npz", **rows)


def for_fuzzing():
    """The tests write these as they run. The fuzzer would take too long to import their libraries."""
    sys.path.insert(0, str(HERE.parents[2]))
    from tianshou.data import VectorReplayBuffer
    from torchrl import data

    from tests.formats import test_library_buffers as tests

    tests.save_sb3(HERE / "sb3.pkl", "ReplayBuffer", 13, 2)
    vector = tests.fill_tianshou(VectorReplayBuffer(8, 2), 6, 2)
    (HERE / "tianshou.pkl").write_bytes(pickle.dumps(vector))
    vector.save_hdf5(HERE / "tianshou.h5", compression="gzip")
    tests.save_cpprb(HERE / "cpprb.npz", 13, safe=False, next_of="obs")
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(12, ndim=2))
    buffer.extend(tests.rollout(range(6), 2).exclude("done", "terminated", "truncated"))
    buffer.dumps(HERE / "torchrl")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()

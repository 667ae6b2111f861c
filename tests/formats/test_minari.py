import json

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from numpy.testing import assert_array_equal

import replaydb as rdb
from replaydb.formats import FormatError, SourceWarning
from replaydb.integrations.gymnasium import Record, RecordVector
from tests.marks import has, needs

pytestmark = pytest.mark.filterwarnings("ignore:.*(set to None|is None, no environment):UserWarning")

PARTS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


class Workshop(gym.Env):
    """Has every kind of space that Minari stores, and infos."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
            arm=spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(4)]),
            order=spaces.Text(6),
            seed=0,
        )
        self.action_space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {"clock": self.steps, "where": {"xy": np.zeros(2)}}

    def step(self, action):
        self.steps += 1
        obs, info = self.reset()
        return obs, self.steps / 3, self.steps % 5 == 0, False, info


def collect(env, steps=45, **options):
    collector = minari.DataCollector(env, **options)
    collector.action_space.seed(0)
    collector.reset(seed=2**63 + 1)
    for _ in range(steps):
        if any(collector.step(collector.action_space.sample())[2:4]):
            collector.reset()
    dataset = collector.create_dataset("made/here-v0", author="A. N. Author", description="Random moves")
    collector.close()
    return dataset


def assert_same(a, b):
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_same(a[key], b[key])
    elif isinstance(a, tuple | list):
        assert type(a) is type(b)
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    else:
        assert_array_equal(a, b, strict=True)


def assert_same_episodes(before, after):
    assert (after.total_episodes, after.total_steps) == (before.total_episodes, before.total_steps)
    for a, b in zip(before, after, strict=True):
        assert_same(
            {part: getattr(a, part) or {} if part == "infos" else getattr(a, part) for part in PARTS},
            {part: getattr(b, part) or {} if part == "infos" else getattr(b, part) for part in PARTS},
        )


def round_trip(root, path=None, **options):
    with rdb.import_from(root / "made/here-v0", path, **options) as buf:
        rdb.export_to(buf, root / "made/again-v0")
    return minari.load_dataset("made/again-v0")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("standard_names", [False, True])
def test_a_collected_dataset_comes_back_equal(root, tmp_path, data_format, standard_names):
    before = collect(gym.make("CartPole-v1", max_episode_steps=16), data_format=data_format)
    after = round_trip(root, tmp_path / "store" if standard_names else None, standard_names=standard_names)
    assert_same_episodes(before, after)
    assert (after.observation_space, after.action_space) == (before.observation_space, before.action_space)
    assert after.recover_environment().spec.max_episode_steps == 16
    assert after.storage.metadata["author"] == {"A. N. Author"}
    episodes = range(before.total_episodes)
    assert list(after.storage.get_episode_metadata(episodes)) == list(
        before.storage.get_episode_metadata(episodes)
    )
    assert "made/again-v0" in minari.list_local_datasets()


@pytest.mark.parametrize("shape", [(5,), (32, 32), (32, 32, 3), (32, 32, 4)])
def test_bytes_are_exported_exactly_or_refused(shape, tmp_path):
    obs, buf = np.random.default_rng(0).integers(256, size=(4, *shape), dtype=np.uint8), rdb.Buffer(None)
    buf.extend(obs=obs[:-1], action=[0, 1, 0], reward=np.ones(3), next_obs=obs[1:])
    if has("minari", "0.5.4"):
        rdb.export_to(buf, tmp_path / "out-v0")
        assert_array_equal(minari.MinariDataset(tmp_path / "out-v0/data")[0].observations, obs)
    else:
        with pytest.raises(rdb.SchemaError, match=r"'obs'.*JPEG"):
            rdb.export_to(buf, tmp_path / "out-v0")
        assert not (tmp_path / "out-v0").exists()


@needs("minari", "0.5.4")
@pytest.mark.parametrize("jpeg_encoding", [False, True])
def test_nested_spaces_images_text_and_infos_come_back_equal(root, tmp_path, jpeg_encoding):
    before = collect(Workshop(), 12, record_infos=True, jpeg_encoding=jpeg_encoding)
    after = round_trip(root, tmp_path / "store")
    assert_same_episodes(before, after)
    assert after.observation_space == before.observation_space
    assert after.storage.jpeg_encoding is False


@pytest.mark.parametrize("inside", ["", "data", "data/main_data.hdf5"])
def test_rows_are_the_episodes_transitions(root, inside):
    dataset = collect(gym.make("CartPole-v1"))
    buf = rdb.import_from(root / "made/here-v0" / inside)
    for stored, episode in zip(buf.episodes(), dataset, strict=True):
        batch = buf.get(stored.ids)
        assert_array_equal(batch["observations"], episode.observations[:-1])
        assert_array_equal(batch["next_observations"], episode.observations[1:])
        assert_array_equal(batch["terminations"], episode.terminations)


def from_episodes(*episodes):
    buffers = [
        EpisodeBuffer(
            observations=np.arange(3.0)[:, None],
            actions=[0, 1],
            terminations=[False, False],
            truncations=[False, False],
            **episode,
        )
        for episode in episodes
    ]
    return minari.create_dataset_from_buffers(
        "made/here-v0",
        buffers,
        observation_space=spaces.Box(0, 9, (1,), float),
        action_space=spaces.Discrete(2),
    )


def test_integer_rewards_in_the_first_episode_do_not_round_later_ones(root):
    from_episodes({"rewards": [0, 1]}, {"rewards": [0.5, 0.25]})
    buf = rdb.import_from(root / "made/here-v0")
    assert buf.get(buf.ids())["rewards"].tolist() == [0, 1, 0.5, 0.25]
    assert [len(episode) for episode in buf.episodes()] == [2, 2]


def test_infos_that_only_some_episodes_have_come_back(root, tmp_path):
    before = from_episodes(
        {"rewards": [0.0, 1.0], "infos": {"cost": [1, 2], "goal": [1, 2, 3, 4, 5]}},
        {"rewards": [0.0, 1.0], "infos": {"cost": [3, 4], "note": ["a", "b", "c"]}},
    )
    with pytest.warns(SourceWarning, match="infos/goal, infos/note"):
        assert_same_episodes(before, round_trip(root, tmp_path / "store"))


def test_a_dataset_without_spaces_does_not_make_its_environment(root, monkeypatch):
    collect(gym.make("CartPole-v1"), 3)
    path = root / "made/here-v0/data/metadata.json"
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "action_space"})
    )
    monkeypatch.setattr(gym, "make", lambda *_: pytest.fail("made an environment"))
    with pytest.raises(FormatError, match="action_space"):
        rdb.import_from(root / "made/here-v0")


@pytest.mark.parametrize("name", ["metadata.json", "main_data.hdf5"])
def test_a_damaged_dataset_is_refused(root, name):
    collect(gym.make("CartPole-v1"), 3)
    path = root / "made/here-v0/data" / name
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(FormatError, match="Minari cannot read"):
        rdb.import_from(root / "made/here-v0")


def recorded(**more):
    buf = rdb.Buffer(None)
    for step in range(3):
        obs = np.full((2, 4), [[step], [10 + step]], np.float32)
        flags = np.array([step == 2, False])
        row = {"obs": obs, "action": [0, 1], "reward": [1.0, 2.0], "next_obs": obs + 1, "terminated": flags}
        buf.extend(row | more, partition=["easy", "hard"])
    return buf


def test_a_recorded_buffer_exports_with_inferred_spaces_and_its_partitions(root):
    rdb.export_to(recorded(logp=[-1.0, -2.0]), root / "mine-v1")
    dataset = minari.load_dataset("mine-v1")
    assert dataset.action_space == spaces.Discrete(2)
    assert dataset.observation_space == spaces.Box(-np.inf, np.inf, (4,), np.float32)
    assert dataset[1].observations[:, 0].tolist() == [10, 11, 12, 13]
    assert dataset[1].infos["logp"].tolist() == [-2, -2, -2]
    assert [(each.terminations[-1], each.truncations[-1]) for each in dataset] == [
        (True, False),
        (False, True),
    ]
    assert rdb.import_from(root / "mine-v1").partitions == {"easy": 3, "hard": 3}


def test_env_gives_the_spaces_and_must_fit(tmp_path):
    rdb.export_to(recorded(), tmp_path / "my data", format="minari", env="CartPole-v1")
    dataset = minari.MinariDataset(tmp_path / "my data/data")
    assert dataset.spec.dataset_id == "my_data-v0"
    assert dataset.observation_space == dataset.recover_environment().observation_space
    with pytest.raises(rdb.SchemaError, match="do not fit"):
        rdb.export_to(recorded(), tmp_path / "other-v0", env="Pendulum-v1")
    with pytest.raises(ValueError, match="cannot make the environment 'Nothing-v0'"):
        rdb.export_to(recorded(), tmp_path / "other-v0", env="Nothing-v0")
    with pytest.raises(ValueError, match="not a Minari dataset id"):
        rdb.export_to(recorded(), tmp_path / "other-v0", dataset_id="no version")
    assert not (tmp_path / "other-v0").exists()


def test_export_needs_the_final_observations(tmp_path):
    with pytest.raises(rdb.SchemaError, match="no next_obs"):
        rdb.export_to(recorded(), tmp_path / "out-v0", fields=["obs", "action", "reward"])


def test_a_next_observation_that_minari_would_lose_is_refused(tmp_path):
    buf = rdb.Buffer(None, fields={"obs": rdb.Field(mutable=True)})
    buf.extend(obs=[0.0, 1.0], action=[0, 0], reward=[0, 0], next_obs=[1.0, 2.0])
    buf.update([1], obs=[7.0])
    with pytest.raises(rdb.SchemaError, match="differs from the following 'obs'"):
        rdb.export_to(buf, tmp_path / "out-v0")


def short_flat_cartpole():
    return gym.wrappers.FlattenObservation(gym.make("CartPole-v1", max_episode_steps=7))


def vector_cartpole(mode, **options):
    return gym.make_vec("CartPole-v1", 2, mode, max_episode_steps=7, **options)


def export_recording(dest, record):
    buf = rdb.Buffer(100)
    env = record(buf)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(5):
        env.step(env.action_space.sample())
    rdb.export_to(buf, dest, env=env)
    env.close()
    return minari.MinariDataset(dest / "data")


@pytest.mark.filterwarnings("error::replaydb.formats.SourceWarning")
@pytest.mark.parametrize(
    ("record", "wrappers"),
    [
        (lambda buf: Record(short_flat_cartpole(), buf), ["FlattenObservation"]),
        (
            lambda buf: gym.wrappers.RecordEpisodeStatistics(Record(short_flat_cartpole(), buf)),
            ["FlattenObservation", "RecordEpisodeStatistics"],
        ),
        (lambda buf: RecordVector(vector_cartpole("vector_entry_point"), buf), []),
        (
            lambda buf: RecordVector(
                vector_cartpole("sync", wrappers=[gym.wrappers.FlattenObservation]), buf
            ),
            ["FlattenObservation"],
        ),
        (
            lambda buf: RecordVector(gym.vector.SyncVectorEnv([short_flat_cartpole] * 2), buf),
            ["FlattenObservation"],
        ),
    ],
)
def test_the_environment_that_recorded_is_recovered_without_its_recorder(tmp_path, record, wrappers):
    dataset = export_recording(tmp_path / "demo-v0", record)
    env = dataset.recover_environment()
    assert [wrapper.name for wrapper in env.spec.additional_wrappers] == wrappers
    assert (env.observation_space, env.action_space) == (dataset.observation_space, dataset.action_space)
    env.reset(seed=0)
    assert [env.step(step % 2)[3] for step in range(7)] == [False] * 6 + [True]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (lambda buf: Record(gym.make("CartPole-v1").unwrapped.__class__(), buf), "gymnasium.make"),
        (lambda buf: Record(gym.Wrapper(gym.make("CartPole-v1")), buf), "Wrapper does not inherit"),
        (lambda buf: Record(gym.wrappers.TransformReward(gym.make("CartPole-v1"), abs), buf), "plain data"),
        (lambda buf: RecordVector(gym.wrappers.vector.ClipReward(vector_cartpole("sync"), 0), buf), "Clip"),
    ],
)
def test_an_environment_that_cannot_be_recovered_is_said_to_be(tmp_path, record, cause):
    with pytest.warns(SourceWarning, match=f"recover_environment.*{cause}"):
        assert export_recording(tmp_path / "demo-v0", record).total_steps >= 5

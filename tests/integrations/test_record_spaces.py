"""Spaces whose members vary in size need no declaration."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv

import replaydb as rdb
from replaydb.distributed import ShardedBuffer
from replaydb.integrations.gymnasium import Record, RecordVector
from replaydb.integrations.torch import DeviceBuffer
from tests.distributed.sharded import fake_ray
from tests.integrations.gymnasium_support import VERSION, AutoresetMode, mode_options
from tests.marks import has

EXACTLY = {"exact": True} if has("gymnasium", "1") else {}

POINT = spaces.Box(0, 9, (2,))
POINTS = spaces.Sequence(POINT, stack=True)
# Each space, and what makes one of its members from a stored value.
SPACES = {
    "graph": (spaces.Graph(POINT, spaces.Discrete(3)), lambda own: spaces.GraphInstance(*own)),
    "nodes": (spaces.Graph(POINT, None), lambda own: spaces.GraphInstance(*own)),
    "stacked": (POINTS, None),
    "sequence": (spaces.Sequence(POINT), tuple),
    "tokens": (spaces.Sequence(spaces.Discrete(9)), tuple),
    "records": (spaces.Sequence(spaces.Dict(at=POINT, name=spaces.Text(3))), None),
    "columns": (spaces.Sequence(spaces.Dict(at=POINT, kind=spaces.Discrete(3)), stack=True), None),
    "text": (spaces.Text(9), None),
}
if VERSION >= (1, 0):
    SPACES["one of"] = (spaces.OneOf([POINT, spaces.Discrete(3), spaces.Text(3)]), None)


class Random(gym.Env):
    def __init__(self, space):
        self.observation_space = self.action_space = copy.deepcopy(space)
        self.observation_space.seed(0)
        self.log = []

    def reset(self, *, seed=None, options=None):
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        self.log.append({"obs": self.obs, "action": action, "next_obs": self.reset()[0]})
        return self.obs, 0.0, len(self.log) % 3 == 0, False, {}


def play(env, steps=6):
    env.reset()
    for _ in range(steps):
        env.step(env.action_space.sample())


def assert_holds(buf, log, member=None, stream=None):
    rows = buf.get(np.concatenate([own.ids for own in buf.episodes() if stream in (None, own.stream)]))
    for name in ("obs", "action", "next_obs"):
        found = list(map(member, rows[name])) if member else rows[name]
        assert data_equivalence(found, [step[name] for step in log], **EXACTLY)


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_members_come_back(name, mode):
    (space, member), buf = SPACES[name], rdb.Buffer(99)
    env = Random(space)
    vector = mode and SyncVectorEnv([lambda: Random(space), lambda: env], **mode_options(mode))
    play(RecordVector(vector, buf) if mode else Record(env, buf))
    assert_holds(buf, env.log, member, 1 if mode else 0)
    assert buf.stats()["cuts"] == 0


def test_a_sequence_may_be_empty_and_can_be_padded():
    env, buf = Random(spaces.Dict(seen=spaces.Sequence(POINT))), rdb.Buffer(9)
    env.reset = lambda **_: (
        setattr(env, "obs", {"seen": (np.float32([1, 2]),) * len(env.log)}) or env.obs,
        {},
    )
    recorder = Record(env, buf)
    recorder.reset()
    for _ in range(3):
        recorder.step({"seen": ()})
    batch = buf.get(buf.ids()).padded()
    assert batch.lengths["next_obs/seen"].ravel().tolist() == [0, 1, 2]
    assert batch["next_obs/seen"][1].tolist() == [[1, 2], [0, 0]]


def test_the_users_declarations_and_roles_are_kept(tmp_path):
    options = {
        "fields": {"obs": rdb.Field(compress=True), "action": rdb.Field(dtype=object)},
        "roles": {"next": {"obs": "later"}},
    }
    for _ in range(2):
        with rdb.Buffer(99, tmp_path, **options) as buf:
            play(Record(Random(POINTS), buf))
    with rdb.open(tmp_path) as buf:
        assert len(buf) == 12
        assert buf.fields["obs"] == rdb.Field(shape=(None, 2), dtype=np.float32, compress=True)
        assert buf.fields["later"].shape == (None, 2) and buf.fields["action"].dtype == object


def test_a_sharded_buffer_needs_no_declaration(monkeypatch):
    fake_ray.run_actors_here(monkeypatch)
    env = Random(POINTS)
    with ShardedBuffer(99, shards=2) as buf:
        play(RecordVector(SyncVectorEnv([lambda: env]), buf))
        assert_holds(buf, env.log)


def test_a_connection_says_what_to_declare():
    env = Random(POINTS)
    with rdb.Buffer(99) as buf, buf.share().connect() as connection:
        recorder = Record(Random(POINTS), connection)
        for _ in range(2):
            with pytest.raises(
                rdb.SchemaError, match=r"'obs': rdb.Field\(shape=\(None, 2\), dtype='float32'"
            ):
                play(recorder)
        assert not buf.fields
    fields = dict.fromkeys(["obs", "action"], rdb.Field(shape=(None, 2), dtype="float32"))
    with rdb.Buffer(99, fields=fields) as buf, buf.share().connect() as connection:
        play(Record(env, connection))
        assert_holds(connection, env.log)


def test_a_device_buffer_refuses_them():
    with pytest.raises(rdb.SchemaError, match="vary in size"):
        Record(Random(spaces.Dict(seen=POINTS)), DeviceBuffer(9, num_envs=1))

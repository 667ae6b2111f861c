"""Fields under other libraries' names, and roles that are declared."""

import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb.formats import FormatError
from tests.buffer.support import files, refused
from tests.systems import needs_share

T, ONES = np.arange(6), np.ones(6)
THREE_STEPS = rdb.NStep(3, 0.5)
# Of six steps with a reward of 1, of which the third terminates and the sixth is truncated.
RETURNS, DISCOUNTS, NEXTS = [1.75, 1.5, 1] * 2, [0, 0, 0, 0.125, 0.25, 0.5], [3, 3, 3, 6, 6, 6]
ENDINGS = [(3, True, True), (3, True, False)]

SPELLINGS = {
    "released": ("obs", "next_obs", "reward", "terminated", "truncated"),
    "d4rl": ("observations", "next_observations", "rewards", "terminals", "timeouts"),
    "minari": ("observations", "next_observations", "rewards", "terminations", "truncations"),
    "tianshou": ("obs", "obs_next", "rew", "terminated", "done"),
    "rllib": ("obs", "new_obs", "rewards", "terminateds", "truncateds"),
    "spinning up": ("obs", "obs2", "rews", "terminal", "timeout"),
    "rlds": ("image", "image_next", "reward", "is_terminal", "is_last"),
    "torchrl": ("observation", "next/observation", "next/reward", "next/terminated", "next/truncated"),
    "lerobot": ("state", "next.state", "next.reward", "next.terminated", "next.done"),
    "capitals": ("Obs", "Next_Obs", "REWARD", "Terminated", "Timeouts"),
}


def six_steps(*names):
    return dict(zip(names, (T, T + 1, ONES, T == 2, T == 5), strict=True))


def holding(rows, **options):
    buf = rdb.Buffer(100, seed=0, **options)
    buf.extend(rows)
    return buf


def endings(buf):
    return [(len(episode), episode.finished, episode.terminated) for episode in buf.episodes()]


def three_steps(buf):
    return buf.get(buf.ids(), view=THREE_STEPS)


def assert_six_steps(buf, following, reward):
    batch = three_steps(buf)
    assert endings(buf) == ENDINGS
    assert [batch[reward].tolist(), batch.discount.tolist(), batch[following].tolist()] == [
        RETURNS,
        DISCOUNTS,
        NEXTS,
    ]
    table = buf.episode_table()
    assert (table["return"].tolist(), table["terminated"].tolist()) == ([3, 3], [True, False])


@pytest.mark.parametrize("names", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_means_the_same_added_or_imported(names, tmp_path):
    rows = six_steps(*names)
    one_by_one = rdb.Buffer(100)
    for t in T:
        one_by_one.add({name: values[t] for name, values in rows.items()})
    np.savez(tmp_path / "steps.npz", **rows)
    for buf in (holding(rows), one_by_one, rdb.import_from(tmp_path / "steps.npz")):
        assert_six_steps(buf, *names[1:3])
        assert (buf.roles["reward"], buf.roles["terminated"]) == names[2:4]
        assert buf.roles["next"] == {names[0]: names[1]}
        assert holding(dict(buf.get(T)), roles=buf.roles).roles == buf.roles


@pytest.mark.parametrize("width", [1, 100], ids=["in the record", "in the heap"])
@pytest.mark.parametrize("following", ["obs_next", "new_obs", "obs2", "next/obs"])
def test_any_next_value_shows_a_reset(following, width):
    obs = np.repeat([[0.0], [1], [2], [7], [8]], width, axis=1)
    buf = holding({"obs": obs, following: obs + 1})
    assert [len(episode) for episode in buf.episodes()] == [3, 2]


def test_rows_added_to_an_import_end_episodes_as_its_own_do(tmp_path):
    rows = six_steps(*SPELLINGS["d4rl"])
    np.savez(tmp_path / "steps.npz", **rows)
    buf = rdb.import_from(tmp_path / "steps.npz")
    buf.extend(rows)
    assert endings(buf) == ENDINGS * 2


@pytest.mark.parametrize(
    "marks",
    [{name: T % 3 == 0} for name in ("is_first", "episode_start", "episode_starts", "is_init")]
    + [{"episode_index": T // 3}, {"eps_id": np.where(T < 3, 9, 0)}],
    ids=lambda marks: next(iter(marks)),
)
def test_a_first_flag_or_an_episodes_id_begins_an_episode(marks, tmp_path):
    np.savez(tmp_path / "steps.npz", obs=T, **marks)
    for buf in (holding({"obs": T, **marks}), rdb.import_from(tmp_path / "steps.npz")):
        assert endings(buf) == [(3, False, False)] * 2
        assert [episode.ended for episode in buf.episodes()] == [True, False]
        assert buf.get([0], view=rdb.Window(6, cross_episodes=True)).first.tolist() == [
            [True, False, False] * 2
        ]
        assert buf.stats()["cuts"] == 0


def test_an_episodes_id_may_be_text():
    buf = holding({"obs": T, "eps_id": list("aabbba")}, fields={"eps_id": rdb.Field(dtype=object)})
    assert [len(episode) for episode in buf.episodes()] == [2, 3, 1]


def test_names_under_next_win_and_then_the_released_ones():
    buf = holding({"reward": ONES, "done": T == 1, "next": {"reward": 2 * ONES, "done": T == 3}})
    assert buf.roles == {"reward": "next/reward", "done": "next/done"}
    assert [len(episode) for episode in buf.episodes()] == [4, 2]
    buf = holding(
        {"rewards": 2 * ONES, "terminals": T == 0, "obs_next": T} | six_steps(*SPELLINGS["released"])
    )
    assert_six_steps(buf, "next_obs", "reward")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nan_in_a_flag_is_false(dtype, tmp_path):
    rows = six_steps(*SPELLINGS["released"])
    rows["terminated"] = np.array([np.nan, -0.0, 1, -np.nan, 0, np.nan], dtype)
    np.savez(tmp_path / "steps.npz", **rows)
    for buf in (holding(rows), rdb.import_from(tmp_path / "steps.npz")):
        assert_six_steps(buf, "next_obs", "reward")


@pytest.mark.parametrize(
    "odd",
    [
        {"timeout": T + 30},
        {"terminal": list("abcdef")},
        {"dones": T * 1j},
        {"is_first": np.zeros((6, 0))},
        {"episode_index": np.arange(12).reshape(6, 2)},
        {"obs2": np.zeros((6, 3))},
        {"rewards": list("abcdef")},
        {"next": {"a": T}},
    ],
    ids=lambda odd: next(iter(odd)),
)
def test_a_field_that_cannot_play_the_role_of_its_name_is_ordinary(odd):
    fields = {name: rdb.Field(dtype=object) for name, values in odd.items() if isinstance(values, list)}
    buf = holding({"obs": T, "reward": ONES, **odd}, fields=fields)
    assert endings(buf) == [(6, False, False)]
    assert three_steps(buf)["reward"].tolist() == [1.75] * 4 + [1.5, 1]


def test_an_added_field_that_is_no_flag_ends_nothing():
    buf = holding({"obs": T})
    buf.add_field("timeout", 30)
    buf.extend(obs=T)
    assert endings(buf) == [(12, False, False)]


def test_a_copy_keeps_a_guess_that_later_values_would_have_undone():
    buf, copy = rdb.Buffer(10), rdb.Buffer(10)
    for value in (0, 2, 0):
        buf.add(dones=value)
    copy.merge(buf)
    assert copy.roles == {"done": "dones"} and endings(copy) == [(2, True, True), (1, False, False)]


OWN_NAMES = ("s", "s2", "r", "dead", "late")
OWN_ROLES = {"reward": "r", "terminated": "dead", "truncated": "late", "next": {"s": "s2"}}


@needs_share
def test_declared_roles_are_shown_and_survive_every_copy(tmp_path):
    buf = holding(six_steps(*OWN_NAMES), roles=OWN_ROLES)
    assert "roles(reward=r, terminated=dead, truncated=late, next s=s2)" in repr(buf)
    buf.save(tmp_path / "saved")
    buf.select(buf.ids()).save(tmp_path / "subset")
    rdb.export_to(buf, tmp_path / "steps.npz")
    merged = rdb.Buffer(None)
    merged.merge(buf)
    copies = [pickle.loads(pickle.dumps(buf)), merged, rdb.import_from(tmp_path / "steps.npz")]
    with rdb.Buffer(100, tmp_path / "saved") as saved, rdb.open(tmp_path / "subset") as subset:
        for each in (buf, saved, subset, *copies):
            assert each.roles == OWN_ROLES
            assert_six_steps(each, "s2", "r")
    with buf.share().connect() as connection:
        assert connection.roles == OWN_ROLES
        assert_six_steps(connection, "s2", "r")
    buf.close()


@pytest.mark.parametrize("standard_names", [False, True])
def test_an_import_takes_roles_by_the_files_names(standard_names, tmp_path):
    np.savez(tmp_path / "steps.npz", **six_steps(*OWN_NAMES))
    buf = rdb.import_from(tmp_path / "steps.npz", roles=OWN_ROLES, standard_names=standard_names)
    assert_six_steps(buf, *(("next_obs", "reward") if standard_names else ("s2", "r")))


def test_none_turns_a_role_off():
    buf = holding(
        {"obs": T, "obs_next": T, "reward": ONES, "dones": T == 2}, roles={"done": None, "next": None}
    )
    assert endings(buf) == [(6, False, False)]
    assert three_steps(buf)["obs_next"].tolist() == T.tolist()
    assert buf.roles == {"reward": "reward", "done": None, "next": None}


def test_zero_in_continues_terminates():
    rows = {"obs": T, "next_obs": T + 1, "reward": ONES, "not_done": 1.0 * (T != 2), "truncated": T == 5}
    assert_six_steps(holding(rows, roles={"continues": "not_done"}), "next_obs", "reward")


def test_each_steps_discount_is_multiplied_in():
    rows = {"reward": [1, 2, 4, 1, 2, 4], "discount": [1, 0.5, 0, 0.5, 1, 0.25], "is_last": T % 3 == 2}
    buf = holding(rows, roles={"discount": "discount"})
    batch = three_steps(buf)
    assert endings(buf) == ENDINGS and "discount=discount" in repr(buf)
    assert batch["reward"].tolist() == [1 + 1 + 0.5, 2 + 1, 4, 1 + 0.5 + 0.5, 2 + 2, 4]
    assert batch.discount.tolist() == [0, 0, 0, 1 / 64, 1 / 16, 1 / 8]
    windows = buf.get([0, 3], view=[rdb.Window(3), THREE_STEPS])
    assert windows.discount.ravel().tolist() == batch.discount.tolist()


@pytest.mark.parametrize(
    ("name", "role"), [("not_done", "continues"), ("masks", "continues"), ("discount", "discount")]
)
def test_a_doubtful_name_is_ignored_with_one_warning(name, role):
    rows = {"reward": ONES, name: 1.0 * (T != 2)}
    buf = holding(rows)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        buf.sample(2)
        for declared in (name, None):
            three_steps(holding(rows, roles={role: declared}))
        assert not caught
        assert three_steps(buf).discount[0] == 0.125
        buf.sample(2, view=rdb.Window(2))
    assert len(caught) == 1 and f'roles={{"{role}": "{name}"}}' in str(caught[0].message)
    assert caught[0].filename == __file__


def test_hindsight_relabels_under_any_names():
    def obs(t):
        return {"achieved_goal": t[:, None] * 1.0, "desired_goal": np.full((6, 1), 99.0)}

    def reached(achieved, desired):
        return (achieved == desired)[:, 0]

    buf = holding(
        {"obs": obs(T), "obs_next": obs(T + 1), "rew": 0 * ONES, "terminals": T < 0, "timeouts": T == 5}
    )
    view = rdb.Hindsight(reached, strategy="final", ratio=1, terminated_fn=reached)
    batch = buf.get(T, view=[view, THREE_STEPS])
    assert (batch["obs/desired_goal"] == 6).all() and (batch["obs_next/desired_goal"] == 6).all()
    assert batch["rew"].tolist() == [0, 0, 0, 0.25, 0.5, 1]
    assert batch.discount.tolist() == [0.125] * 3 + [0] * 3


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"reward": "rr"}, "'reward' names 'rr'.*no such field"),
        ({"next": {"s": "s3"}}, "'next' names 's3'"),
        ({"next": {"x": "s2"}}, "'next' names 'x'"),
        ({"terminated": "text"}, "'terminated' needs real numbers"),
    ],
)
def test_a_role_without_a_fitting_field_changes_nothing(roles, message, tmp_path):
    rows, fields = six_steps(*OWN_NAMES) | {"text": list("abcdef")}, {"text": rdb.Field(dtype=object)}
    buf = rdb.Buffer(10, roles=roles, fields=fields)
    with refused(buf, rdb.SchemaError, message):
        buf.extend(rows)

    holding(rows, path=tmp_path / "store", fields=fields).close()
    np.savez(tmp_path / "steps.npz", **rows)
    before = files(tmp_path)
    with pytest.raises(rdb.SchemaError, match=message):
        rdb.Buffer(100, tmp_path / "store", roles=roles)
    with pytest.raises((rdb.SchemaError, FormatError), match=next(iter(roles)) + "|'text'"):
        rdb.import_from(tmp_path / "steps.npz", tmp_path / "imported", roles=roles)
    assert files(tmp_path) == before


@pytest.mark.parametrize("roles", ["reward", {"rewad": "r"}, {"reward": 3}, {"next": "s2"}, {"agents": "a"}])
def test_roles_of_the_wrong_form_are_refused_at_once(roles):
    with pytest.raises(rdb.SchemaError, match="role"):
        rdb.Buffer(10, roles=roles)


def test_roles_declared_later_leave_the_boundaries_and_move_the_views(tmp_path):
    holding(six_steps(*OWN_NAMES), path=tmp_path).close()
    with rdb.Buffer(100, tmp_path, roles=OWN_ROLES) as buf:
        buf.extend(six_steps(*OWN_NAMES))
    with rdb.open(tmp_path) as buf:
        assert endings(buf) == [(6, True, False), *ENDINGS]
        batch = three_steps(buf)
        assert [batch["r"].tolist(), batch.discount.tolist(), batch["s2"].tolist()] == [
            RETURNS * 2,
            DISCOUNTS * 2,
            NEXTS * 2,
        ]


def test_a_format_1_store_keeps_its_boundaries(tmp_path):
    """The first release wrote it, and joined rows 0 to 5 although `dones` is true at 2 and 5. Stream 1 has
    two rows. `obs` and `next_obs` are always 0, so they show no reset."""
    shutil.copytree(Path(__file__).parents[1] / "golden" / "v1-names", tmp_path / "store")
    with rdb.open(tmp_path / "store") as buf:
        assert endings(buf) == [(6, True, True), (2, False, False)]
        assert [episode.ended for episode in buf.episodes()] == [True, False]
        batch = buf.get(T, view=THREE_STEPS)
        assert [batch["rewards"].tolist(), batch["state_next"].tolist()] == [RETURNS, NEXTS]
        assert not batch.discount.any()
        buf.extend(obs=0 * T, next_obs=0 * T, state=T + 6, state_next=T + 7, rewards=ONES, dones=T % 3 == 2)
    with rdb.open(tmp_path / "store") as buf:
        assert [len(episode) for episode in buf.episodes()] == [6, 2, 3, 3]


def test_a_merge_says_when_rows_would_lose_their_roles():
    ours, theirs = rdb.Buffer(9), rdb.Buffer(9, roles={"continues": "going"})
    for buf in (ours, theirs):
        buf.add(reward=1.0, going=False)
    with pytest.warns(RuntimeWarning, match="has roles={'continues': 'going'}"):
        ours.merge(theirs)

"""Attrs, roles and holes in the commands, and in what they export."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replaydb as rdb

HOSTILE = "<script>alert(1)</script>\x1b[2J"


@pytest.fixture
def demos(tmp_path):
    """Four episodes of 5 steps that pay their number, and one that is still running."""
    with rdb.Buffer(None, tmp_path / "demos", roles={"reward": "pay", "terminated": "dead"}) as buf:
        for k, task in enumerate(["lift the cup", "open the door", "drop the cup", HOSTILE]):
            obs = np.arange(6.0) + 10 * k
            buf.extend(
                obs=obs[:-1],
                action=np.arange(5),
                pay=np.full(5, float(k)),
                next_obs=obs[1:],
                dead=np.arange(5) == 4,
            )
            buf.end_episode(attrs={"task": task, "success": k % 2 == 0, "noise": np.float32(k / 10)})
        buf.annotate(0, length=99, seed=2**60 + 1)
        buf.add(obs=50.0, action=0, pay=7.0, next_obs=51.0, dead=False)
    return tmp_path / "demos"


def test_episodes_are_listed_with_their_attrs(run, demos):
    lines = [" ".join(line.split()) for line in run("episodes", demos).output.splitlines()]
    assert lines[0].startswith("first_id partition stream length return state task success noise")
    assert lines[2] == "5 0 0 5 5 terminated open the door False 0.1 - -"
    assert lines[-1] == "5 episodes, 21 rows."
    assert "\x1b" not in run("episodes", demos).output
    listed = json.loads(run("episodes", demos, "--json").output)
    assert [each["return"] for each in listed] == [0, 5, 10, 15, 7]
    assert (listed[0]["length"], listed[0]["attrs"]["length"], listed[3]["attrs"]["task"]) == (5, 99, HOSTILE)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (["success=true"], [0, 10]),
        (["success != True"], [5, 15]),
        (["success=null"], [20]),
        (["task~cup", "return>0"], [10]),
        (["task=open the door"], [5]),
        (["noise=0.1"], [5]),
        (["length<=1"], [20]),
        (["attrs/length==99"], [0]),
        ([f"seed={2**60}"], []),
        (["task=__import__('os')"], []),
    ],
)
def test_conditions(run, demos, conditions, expected):
    output = run("episodes", demos, "--json", *(f"--where={each}" for each in conditions)).output
    assert [each["first_id"] for each in json.loads(output)] == expected


def test_bad_conditions(run, demos, tmp_path):
    assert "is not a condition" in run("episodes", demos, "--where", "success", exit_code=2).output
    assert "No episode has 'sucess'" in run("episodes", demos, "--where", "sucess=true", exit_code=1).output
    assert "cannot be checked" in run("episodes", demos, "--where", "success=yes", exit_code=1).output
    assert "partitions are: 0" in run("episodes", demos, "--partition", "x", exit_code=1).output
    assert (
        "No episode meets"
        in run("export", demos, tmp_path / "a.npz", "--where", "length>9", exit_code=1).output
    )
    assert not (tmp_path / "a.npz").exists()


def test_what_the_writer_had_not_ended_is_running(run, tmp_path):
    with rdb.Buffer(None, tmp_path) as buf:
        buf.extend(x=np.arange(12), stream=[0] * 4 + [1] * 4 + [2] * 4)
        buf.end_episode(1, attrs={"goal": np.arange(30) / 2})
        buf.end_episode(2, attrs={"goal": np.array([0.25, 1])})
        buf.remove([0, 1, 2, 9])
    lines = [" ".join(line.split()) for line in run("episodes", tmp_path).output.splitlines()]
    assert (lines[1], lines[3]) == ("3 0 0 1 - running -", "8 0 2 3 - ended, partial [0.25, 1]")
    [found] = json.loads(run("episodes", tmp_path, "--json", "--where", "complete=true").output)
    assert found["attrs"] == {"goal": [k / 2 for k in range(30)]}
    assert "12 added, 4 evicted or removed" in run("info", tmp_path).output


def test_repair_keeps_attrs_and_leaves_removed_rows_out(run, demos, tmp_path):
    with rdb.open(demos) as buf:
        buf.remove([6, 10, 11, 12, 13, 14])
    assert "is intact" in run("verify", demos).output
    assert "Wrote 15 rows of checkpoint 2" in (said := run("repair", demos, tmp_path / "mended").output)
    assert "None of its rows was lost" in said
    listed = json.loads(run("episodes", tmp_path / "mended", "--json", "--where", "task!=null").output)
    found = [(each["length"], each["complete"], each["attrs"]["task"]) for each in listed]
    assert found == [(5, True, "lift the cup"), (4, False, "open the door"), (5, True, HOSTILE)]


def test_an_empty_store_lists_nothing(run, tmp_path):
    with rdb.Buffer(5, tmp_path) as buf:
        buf.checkpoint()
    assert run("episodes", tmp_path).output == "0 episodes, 0 rows.\n"


def test_info_shows_roles_eviction_and_attrs(run, demos, tmp_path):
    text = " ".join(run("info", demos).output.split())
    for part in ("Eviction oldest, by row", "Attrs task, success, noise", "reward pay", "obs -> next_obs"):
        assert part in text
    with rdb.Buffer(5, tmp_path / "other", evict="reservoir", evict_by="episode") as buf:
        buf.add(dones=False)
        buf.add_field("value", 0.5)
    assert "mutable, may be left out" in run("info", tmp_path / "other").output
    found = json.loads(run("info", tmp_path / "other", "--json").output)
    assert (found["evict"], found["evict_by"], found["attrs"]) == ("reservoir", "episode", [])
    assert found["roles"]["done"] == "dones" and found["fields"]["value"]["default"] == 0.5


def test_the_report_shows_attrs_as_text(run, demos, tmp_path):
    pytest.importorskip("matplotlib")
    run("report", demos, "-o", tmp_path / "page.html")
    page = " ".join((tmp_path / "page.html").read_text().split())
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "\x1b" not in page
    assert "lift the cup" in page and "mean 7.5" in page


def test_the_report_counts_an_episode_that_end_episode_ended(run, tmp_path):
    pytest.importorskip("matplotlib")
    with rdb.Buffer(None, tmp_path / "store") as buf:
        for seed in range(8):
            buf.extend(reward=np.ones(5))
            buf.end_episode(attrs={"seed": seed})
    run("report", tmp_path / "store", "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "8 whole episodes" in page and "still running" not in page and "0 to 7, mean 3.5" in page


def runs_of(path):
    """The observations of each episode, as a reader of the file finds them."""
    with rdb.import_from(path, None, standard_names=True) as back:
        return [back.get(episode.ids)["obs"].tolist() for episode in back.episodes()]


NAMES = ["out.npz", "out.hdf5", "out-v0"]


@pytest.mark.parametrize("name", NAMES)
def test_export_chooses_episodes(run, demos, tmp_path, name):
    pytest.importorskip("minari")
    assert "10 rows" in run("export", demos, tmp_path / name, "--where", "success=false").output
    assert runs_of(tmp_path / name) == [[10, 11, 12, 13, 14], [30, 31, 32, 33, 34]]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("removes", [False, True])
def test_no_reader_joins_the_rows_around_a_hole(tmp_path, name, removes):
    pytest.importorskip("minari")
    buf = rdb.Buffer(None)
    steps = np.arange(100)
    buf.extend(
        obs=steps * 0.0, action=steps, reward=steps * 1.0, next_obs=steps * 0.0, terminated=steps % 4 == 3
    )
    buf.remove(steps[16:])  # So many that the others are moved.
    gone = [1, 4, 5, 6, 7, 11]
    if removes:
        buf.remove(gone)
    assert rdb.export_to(buf if removes else buf.select(np.delete(steps[:16], gone)), tmp_path / name) == 10
    with rdb.import_from(tmp_path / name, None, standard_names=True) as back:
        found = [back.get(episode.ids)["action"].tolist() for episode in back.episodes()]
        assert found == [[0], [2, 3], [8, 9, 10], [12, 13, 14, 15]]
        assert [episode.terminated for episode in back.episodes()] == [False, True, False, True]
        if name != "out-v0":  # Minari has no gaps.
            pairs = back.sample(200, view=rdb.Window(2, cross_episodes=True))["action"]
            assert_array_equal(pairs[:, 1], pairs[:, 0] + 1)


@pytest.mark.parametrize("name", NAMES)
def test_export_follows_declared_roles(demos, tmp_path, name):
    pytest.importorskip("minari")
    with rdb.open(demos) as buf:
        same = rdb.Buffer(None, roles=buf.roles)
        rows = dict(buf.get(np.arange(20)))
    same.extend(rows | {"obs": np.zeros(20), "next_obs": np.zeros(20)})
    rdb.export_to(same, tmp_path / name)
    with rdb.import_from(tmp_path / name, None) as back:
        table = back.episode_table()
    assert table["return"].tolist() == [0, 5, 10, 15] and table["terminated"].all()


def test_minari_gets_the_attrs_that_it_can_hold(demos, tmp_path):
    minari = pytest.importorskip("minari")
    with rdb.open(demos) as buf:
        buf.annotate(
            5, total_steps=1, seed="none", mixed=[1, None], goal={"xy": np.ones(2)}, big=np.zeros(10**5)
        )
        with pytest.warns(Warning, match="'total_steps', 'seed', 'mixed', 'big'"):
            rdb.export_to(buf, tmp_path / "demos-v0")
    storage = minari.MinariDataset(tmp_path / "demos-v0" / "data").storage
    first, second = storage.get_episode_metadata([0, 1])
    assert (first["task"], first["success"], first["seed"]) == ("lift the cup", True, 2**60 + 1)
    assert second["total_steps"] == 5 and second["goal"]["xy"].tolist() == [1, 1]


def test_import_takes_roles(run, tmp_path):
    np.savez(
        tmp_path / "in.npz", x=np.arange(4), y=np.arange(4) + 1, r=np.ones(4), end=[0, 1, 0, 1], done=[1] * 4
    )
    roles = ["--role=reward=r", "--role=terminated=end", "--role=next.x=y", "--role=done="]
    run("import", tmp_path / "in.npz", tmp_path / "store", *roles)
    with rdb.open(tmp_path / "store") as buf:
        assert buf.roles == {"reward": "r", "terminated": "end", "done": None, "next": {"x": "y"}}
        assert buf.episode_table()["return"].tolist() == [2, 2]
    for bad, code, message in (
        ("reward", 2, "not a role"),
        ("prize=r", 1, "unknown role"),
        ("reward=q", 1, "no such"),
    ):
        assert (
            message
            in run("import", tmp_path / "in.npz", tmp_path / "b", "--role", bad, exit_code=code).output
        )


def test_agents_with_int_keys_are_shown(run, tmp_path):
    pytest.importorskip("matplotlib")
    with rdb.Buffer(None, tmp_path / "store") as buf:
        buf.add(obs={0: 0.0, 1: 0.0}, reward={0: 1.0, 1: 2.0}, terminated={0: False, 1: True})
        buf.add(obs={0: 0.0}, reward={0: 1.0}, terminated={0: True})
    assert "agents 0, 1" in " ".join(run("info", tmp_path / "store").output.split())
    [found] = json.loads(run("episodes", tmp_path / "store", "--json").output)
    assert [found[name] for name in ("return", "return/0", "return/1", "complete")] == [4, 2, 2, True]
    run("report", tmp_path / "store", "-o", tmp_path / "page.html")
    assert "1 whole episode" in (tmp_path / "page.html").read_text()

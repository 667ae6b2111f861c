import json
import os
import subprocess
import sys

import numpy as np
import pytest

import replaydb as rdb


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def damage_rows_of(store, partition):
    """Flips a bit in one stored observation."""
    with rdb.open(store, readonly=True) as buf:
        stored = buf.get(buf.ids(partition)[50:51])["obs"].tobytes()
    ((path, content),) = [(path, content) for path, content in contents(store).items() if stored in content]
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.seek(content.index(stored))
        file.write(bytes([stored[0] ^ 1]))


def test_info(run, store):
    lines = [line.split() for line in run("info", store).output.splitlines()]
    assert lines[1][:4] == ["Rows", "400", "(capacity", "1,000;"]
    assert ["obs", "float32", "64"] in lines
    assert ["reach", "300", "rows", "75.0%"] in lines
    assert ["step", "400"] in lines


def test_info_as_strict_json(run, store):
    info = json.loads(run("info", store, "--json").output, parse_constant=pytest.fail)
    assert (info["rows"], info["capacity"], info["checkpoint"], info["sampler"]["alpha"]) == (
        400,
        1000,
        2,
        0.6,
    )
    assert (info["fields"]["obs"]["shape"], info["fields"]["obs"]["dtype"]) == ([64], "float32")
    assert [(each["name"], each["rows"]) for each in info["partitions"]] == [("reach", 300), (7, 100)]
    assert [(each["number"], each["rows"]) for each in info["checkpoints"]] == [(1, 300), (2, 400)]
    assert info["meta"] == {"step": 400, "loss": "nan", "weights": "<float64 array of shape (4, 5)>"}
    older = json.loads(run("info", store, "--json", "--checkpoint", 1).output)
    assert (older["rows"], older["checkpoint"]) == (300, 1)


def test_info_of_an_empty_store(run, tmp_path):
    rdb.Buffer(None, tmp_path / "store").close()
    assert "0 (no limit" in run("info", tmp_path / "store").output
    assert json.loads(run("info", tmp_path / "store", "--json").output)["rows"] == 0


def test_info_does_not_check_the_rows(run, store):
    damage_rows_of(store, 7)
    assert json.loads(run("info", store, "--json").output)["rows"] == 400


def test_control_characters_in_names_stay_text(run, tmp_path):
    name = "\x1b[2J\r\n\x9b\u202e"
    with rdb.Buffer(None, tmp_path / "store") as buf:
        buf.add({name: 1}, partition=name)
        buf.checkpoint({name: name})
    shown = run("info", tmp_path / "store").output
    assert shown.count(r"\x1b[2J\r\n\x9b\u202e") == 4
    shown += run("info", tmp_path / "store", "--json").output
    shown += run("export", tmp_path / "store", tmp_path / "x.h5", exit_code=1).output
    assert shown.replace("\n", "").isprintable()


def test_reading_commands_work_beside_a_writer_and_change_nothing(run, store, tmp_path):
    with rdb.open(store):
        before = contents(store)
        run("info", store)
        run("verify", store)
        run("export", store, tmp_path / "out.npz")
        run("report", store, "-o", tmp_path / "out.html")
        run("repair", store, tmp_path / "copy")
        assert contents(store) == before


def test_verify_names_the_damage_and_the_way_out(run, store):
    assert "is intact (2 checkpoints" in run("verify", store).output
    damage_rows_of(store, 7)
    result = run("verify", store, exit_code=1)
    assert "checkpoint 1  intact" in result.stdout
    assert "Checkpoint 1 is the newest intact one. `replaydb repair" in result.stderr
    found = json.loads(run("verify", store, "--json", exit_code=1).stdout)
    assert found["ok"] is False
    assert [each["problem"] is None for each in found["checkpoints"]] == [True, False]


def test_repair_says_what_was_lost(run, store, tmp_path):
    damage_rows_of(store, "reach")
    shown = run("repair", store, tmp_path / "mended").output
    run("verify", tmp_path / "mended")
    with rdb.open(tmp_path / "mended") as buf:
        assert 0 < len(buf) < 400
        assert f"Wrote {len(buf)} rows" in shown
        assert f"Lost {400 - len(buf)} row" in shown
        assert json.loads(run("repair", store, tmp_path / "again", "--json").stdout)["rows_kept"] == len(buf)


def test_export_and_import(run, store, tmp_path):
    assert "100 rows" in run("export", store, tmp_path / "7.hdf5", "--partition", "7").output
    shown = run(
        "import", tmp_path / "7.hdf5", tmp_path / "new", "--standard-names", "--compress", "obs"
    ).output
    assert "100 rows in 1 partition" in shown
    with rdb.open(tmp_path / "new") as new, rdb.open(store) as old:
        assert new.fields["obs"].compress
        np.testing.assert_array_equal(new.get(new.ids())["obs"], old.get(old.ids(7))["obs"])


def test_a_warning_is_one_plain_line(run, tmp_path):
    np.savez(tmp_path / "in.npz", observations=np.arange(4), terminals=np.zeros(4))
    (line,) = run("import", tmp_path / "in.npz", tmp_path / "a").stderr.splitlines()
    assert line.startswith("Warning: ")
    assert "--max-episode-steps" in line
    assert not run("import", tmp_path / "in.npz", tmp_path / "b", "--max-episode-steps", 2).stderr


def test_stores_at_urls(run, store, tmp_path):
    url = f"memory://{tmp_path.name}/store"
    run("export", store.as_uri(), tmp_path / "out.npz")
    run("import", tmp_path / "out.npz", url)
    assert json.loads(run("info", url, "--json").output)["rows"] == 400
    assert "is intact" in run("verify", url).output
    assert "Wrote 400 rows" in run("repair", url, tmp_path / "copy").output
    run("report", url, "-o", tmp_path / "out.html")
    assert url in (tmp_path / "out.html").read_text()


def test_a_password_in_a_url_is_never_shown(run, store, tmp_path):
    url = f"memory://me:hunter2@{tmp_path.name}/store"
    run("export", store, tmp_path / "out.npz", "--field", "action")
    results = [run("import", tmp_path / "out.npz", url), run("info", url), run("verify", url)]
    results += [run("info", url, "--json"), run("report", url, "-o", tmp_path / "out.html")]
    results += [run("info", url + "2", exit_code=1), run("export", store, url, exit_code=1)]
    assert "hunter2" not in "".join(result.output for result in results) + (tmp_path / "out.html").read_text()


def test_an_empty_path_is_a_usage_error(run):
    assert "it is empty" in run("info", "", exit_code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("info missing", "missing"),
        ("info notes.txt", "notes.txt"),
        ("info store --checkpoint 9", "9"),
        ("info nosuchscheme://x", "nosuchscheme"),
        ("verify missing", "missing"),
        ("repair missing new", "missing"),
        ("repair store notes.txt", "notes.txt"),
        ("import missing new", "missing"),
        ("import notes.txt new", "no known format"),
        ("import memory://x new", "Copy it"),
        ("import data.npz store", "not an empty folder"),
        ("import data.npz new --name x", "no option"),
        ("import data.npz new --compress nothing", "nothing"),
        ("export store data.npz", "--overwrite"),
        ("export store out.csv", "--format"),
        ("export store notes.txt/out.npz", "is a file"),
        ("export store memory://out.npz", "local path"),
        ("report missing", "missing"),
        ("report store -o store", "Give a local file"),
    ],
)
def test_a_users_error_is_one_message(run, store, monkeypatch, arguments, cause):
    monkeypatch.chdir(store.parent)
    (store.parent / "notes.txt").write_text("mine")
    np.savez("data.npz", x=np.arange(3))
    result = run(*arguments.split(), exit_code=1)
    assert result.stderr.startswith("Error: ")
    assert cause in result.stderr
    assert not result.stdout
    assert sorted(os.listdir()) == ["data.npz", "notes.txt", "store"]


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("matplotlib", "report", ["report"]),
        ("h5py", "hdf5", ["export", "x.h5"]),
        ("minari", "minari", ["export", "x-v0"]),
    ],
)
def test_a_missing_extra_gives_the_install_command(run, store, monkeypatch, module, extra, arguments):
    monkeypatch.chdir(store.parent)
    monkeypatch.setitem(sys.modules, module, None)
    result = run(arguments[0], store, *arguments[1:], exit_code=1)
    assert f'pip install "replaydb[{extra}]"' in result.stderr


def test_python_m_runs_the_command_and_loads_no_extra(store):
    command = [sys.executable, "-X", "importtime", "-m", "replaydb", "info", "--json", store]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["rows"] == 400
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"matplotlib", "jinja2", "h5py", "minari", "fsspec"}

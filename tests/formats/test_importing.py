"""What `import_from` does whatever the format: detection, paths, staging and refusals."""

import dataclasses
import errno
import io
import os
import pickle
import stat
import subprocess
import sys
from collections import deque

import numpy as np
import pytest

import replaydb as rdb
from replaydb.formats import FORMATS, FormatError, SkippedFileWarning, SourceWarning
from tests.formats.legacy_cases import ROOT, contents, copy_case, counters
from tests.formats.legacy_writers import MakesFolder, write_chunk

LAYOUTS = ["hdf5-items", "mtrl", "multi-agent-npz", "multi-env-pickle", "replay-memory"]


@pytest.fixture
def source(tmp_path):
    return copy_case("replay-memory/wrapped", tmp_path / "data")


def test_an_unknown_layout_lists_what_was_looked_for(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    for unknown in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FormatError) as error:
            rdb.import_from(unknown)
        for words in (*FORMATS, "scalar_data.pkl", "<first>_<last>.pt", "buffer_env<id>.pkl"):
            assert words in str(error.value)


def test_wrong_arguments_are_named(source, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        rdb.import_from(tmp_path / "nowhere")
    with pytest.raises(FormatError, match=r"Unknown format 'csv'.*mtrl"):
        rdb.import_from(source, format="csv")
    with pytest.raises(FormatError, match="not in the format 'mtrl'"):
        rdb.import_from(source, format="mtrl")
    with pytest.raises(ValueError, match="Download it"):
        rdb.import_from("memory://old")
    with pytest.raises(rdb.StoreError, match=r"save\(url\)"):
        rdb.import_from(source, "memory://new")
    with pytest.raises(ValueError, match="no option 'colour'"):
        rdb.import_from(source, colour="red")


def test_two_formats_in_one_folder_need_a_choice(source):
    (source / "0_3.pt").write_bytes((ROOT / "mtrl/pixels/data/0_3.pt").read_bytes())
    with pytest.raises(FormatError, match="mtrl, replay-memory"):
        rdb.import_from(source)
    assert len(rdb.import_from(source, format="mtrl")) == 4


def test_a_store_is_pointed_to_open(source, tmp_path):
    rdb.import_from(source, tmp_path / "store").close()
    with pytest.raises(FormatError, match=r"replaydb\.open"):
        rdb.import_from(tmp_path / "store")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_paths_may_be_spelled_any_way(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = copy_case(f"{layout}/wrapped", tmp_path / "old données [1]")
    wanted = counters(rdb.import_from(folder))
    with rdb.import_from("old données [1]/", "new/läufe 2/") as buffer:
        assert counters(buffer) == wanted
    monkeypatch.setenv("HOME", str(tmp_path))
    rdb.import_from("~/old données [1]", "~/at home").close()
    for store in ("new/läufe 2", "at home"):
        with rdb.open(tmp_path / store) as buffer:
            assert counters(buffer) == wanted


def test_the_store_is_checkpointed_and_stays_writable(source, tmp_path):
    with rdb.import_from(source, tmp_path / "store") as buffer:
        with rdb.open(tmp_path / "store", readonly=True) as reader:
            assert len(reader) == 6
        buffer.extend(dict(buffer.get(buffer.ids()[:1])))
        wanted = counters(buffer)
    with rdb.open(tmp_path / "store") as buffer:
        assert counters(buffer) == wanted


def test_an_empty_folder_is_used_and_any_other_is_refused(source, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty" / ".DS_Store").write_text("mine")
    rdb.import_from(source, tmp_path / "empty").close()
    assert (tmp_path / "empty" / ".DS_Store").read_text() == "mine"
    before = contents(tmp_path)
    for taken in ("empty", "data", "empty/.DS_Store", "empty/.DS_Store/below"):
        with pytest.raises(rdb.StoreError):
            rdb.import_from(source, tmp_path / taken)
    assert contents(tmp_path) == before


def test_an_interrupted_import_leaves_nothing(tmp_path, monkeypatch):
    source = copy_case("mtrl/part-filled", tmp_path / "data")

    def interrupt(self, *args):
        assert len(self) == 14
        raise KeyboardInterrupt

    monkeypatch.setattr(rdb.Buffer, "checkpoint", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rdb.import_from(source, tmp_path / "runs" / "store")
    assert os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("hdf5-items", "scalar_data.pkl"),
        ("mtrl", "5_7.pt"),
        ("multi-env-pickle", "buffer_env02.pkl"),
        ("replay-memory", "replay_memory-agent.pkl-2"),
    ],
)
def test_a_foreign_global_is_refused_by_name_and_never_runs(layout, name, tmp_path):
    source = copy_case(f"{layout}/wrapped", tmp_path / "data")
    payload = deque([MakesFolder(tmp_path / "ran")])
    if layout == "mtrl":
        write_chunk(source / name, payload)
    else:
        (source / name).write_bytes(pickle.dumps(payload))
    before = contents(source)
    with pytest.raises(pickle.UnpicklingError, match=rf"{name}.*posix\.mkdir"):
        rdb.import_from(source, tmp_path / "store")
    assert (os.listdir(tmp_path), contents(source)) == (["data"], before)


@pytest.mark.parametrize(
    ("case", "name", "compressed"),
    [
        ("mtrl/pixels", "env_obs", {"env_obs", "next_env_obs"}),
        ("hdf5-items/ragged-clouds", "pcd", {"pcd"}),
        ("replay-memory/info-dicts", "info", {"info"}),
    ],
)
def test_a_declaration_adds_to_what_the_importer_found(case, name, compressed, tmp_path):
    source = copy_case(case, tmp_path / "data")
    plain = rdb.import_from(source)
    buffer = rdb.import_from(source, fields={name: rdb.Field(compress=True)})
    assert buffer.fields == {
        key: dataclasses.replace(field, compress=key in compressed) for key, field in plain.fields.items()
    }
    np.testing.assert_equal(dict(buffer.get(buffer.ids())), dict(plain.get(plain.ids())))


def test_a_declared_dtype_replaces_the_importers(source):
    assert rdb.import_from(source, fields={"reward": rdb.Field(dtype="f2")}).fields["reward"].dtype == "f2"


def test_warnings_point_at_the_caller(tmp_path):
    with pytest.warns(SkippedFileWarning) as caught:
        rdb.import_from(copy_case("multi-agent-npz/broken-newest", tmp_path / "data"))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_bar_shows_only_on_a_terminal(terminal, source, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    rdb.import_from(source)
    assert ("Importing" in screen.getvalue()) == terminal


def test_torch_and_tensorflow_are_not_loaded():
    script = (
        "import sys, replaydb; [replaydb.import_from(path) for path in sys.argv[1:]];"
        "print({'torch', 'tensorflow', 'h5py'} & set(sys.modules))"
    )
    folders = [ROOT / layout / "part-filled" / "data" for layout in LAYOUTS[1:]]
    assert subprocess.check_output([sys.executable, "-c", script, *folders], text=True) == "set()\n"


def test_a_mount_that_cannot_sync_folders_takes_imports_and_exports(source, tmp_path, monkeypatch):
    def fsync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    with rdb.import_from(source, tmp_path / "new" / "store") as buffer:
        assert rdb.export_to(buffer, tmp_path / "out" / "rows.npz", fields=["reward"]) == 6


@pytest.mark.parametrize(
    ("layout", "store"),
    [
        ("mtrl", "replaydb"),
        ("multi-agent-npz", "buffer/30/replaydb"),
        ("replay-memory", "replay_memory-agent.replaydb-2"),
    ],
)
def test_what_a_drop_in_class_saved_is_pointed_out(layout, store, tmp_path):
    later = rdb.Buffer(1)
    later.add(reward=1.0)
    later.save(copy_case(f"{layout}/part-filled", tmp_path / "both") / store)
    later.save(tmp_path / "new" / store)
    with pytest.warns(SourceWarning, match=f"out of date.*both/{store}"):
        rdb.import_from(tmp_path / "both")
    with pytest.raises(FormatError, match=f"needs no import.*new/{store}"):
        rdb.import_from(tmp_path / "new")


@pytest.mark.parametrize("layout", ["mtrl", "multi-agent-npz"])
def test_a_subfolder_that_may_not_be_entered_is_passed_over(layout, tmp_path, monkeypatch):
    source = copy_case(f"{layout}/part-filled", tmp_path / "data")
    wanted = counters(rdb.import_from(source))
    locked = source / ("buffer" if layout == "multi-agent-npz" else "") / "lost+found"
    locked.mkdir()
    real_stat = os.stat

    def guarded_stat(path, **options):  # Permissions alone would not stop root.
        if str(path).startswith(f"{locked}/"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real_stat(path, **options)

    monkeypatch.setattr(os, "stat", guarded_stat)
    assert counters(rdb.import_from(source)) == wanted

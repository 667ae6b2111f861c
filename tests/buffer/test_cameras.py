"""`compress="jpeg"` and `"video"`, and `resize=`."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
import simplejpeg
from PIL import Image

import replaydb as rdb
from replaydb import maintenance
from replaydb._engine.plans.plan import ReadPlan
from replaydb._images import video
from replaydb._images.frame import Frame
from tests.buffer.support import assert_same, disk_bytes, refused, run_python
from tests.systems import needs_share

CODECS = pytest.mark.parametrize("codec", ["jpeg", "video"])


def scene(t, height=48, width=64):
    """Smooth colours that move, so that no two frames, rows, columns or channels are alike."""
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(x / 9 + t / 2), np.sin(y / 7 - t / 3), np.sin((x + y) / 11 + t)]
    return (128 + 60 * np.stack(waves, axis=-1)).astype(np.uint8)


def psnr(found, expected):
    assert (found.shape, found.dtype) == (np.shape(expected), np.uint8)
    return 10 * np.log10(255**2 / max(np.mean((found - np.float64(expected)) ** 2), 1e-9))


def step(t):
    return {"obs": scene(t), "next_obs": scene(t + 1), "reward": float(t), "done": t % 9 == 8}


def recording(codec, count=20, capacity=None, path=None, **options):
    buf = rdb.Buffer(capacity, path, fields={"obs": rdb.Field(compress=codec)}, seed=0, **options)
    for t in range(count):
        buf.add(step(t))
    return buf


def everything(buf):
    return dict(buf.get(buf.ids()))


LAYOUTS = {
    "colour": (scene, {}),
    "odd sides": (lambda t: scene(t, 31, 45), {}),
    "channels first": (lambda t: scene(t).transpose(2, 0, 1), {}),
    "grey": (lambda t: scene(t, 33, 47)[..., 0], {}),
    "grey, last": (lambda t: scene(t)[..., :1], {}),
    "grey, first": (lambda t: scene(t)[None, ..., 1], {}),
    "grey stack": (lambda t: np.stack([scene(t + k)[..., 0] for k in range(4)]), {"stack_axis": 0}),
    "grey stack, last": (lambda t: np.dstack([scene(t + k)[..., 0] for k in range(3)]), {"stack_axis": -1}),
    "colour stack": (lambda t: np.stack([scene(t), scene(t + 1)]), {"stack_axis": 0}),
    "joined, last": (
        lambda t: np.dstack([scene(t + k) for k in range(3)]),
        {"stack_axis": 2, "stack_size": 3},
    ),
    "joined, first": (
        lambda t: np.dstack([scene(t + k) for k in range(3)]).transpose(2, 0, 1),
        {"stack_axis": 0, "stack_size": 3},
    ),
}


@CODECS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_back_closely_and_the_same_each_time(codec, layout):
    observe, options = LAYOUTS[layout]
    values = np.stack([observe(t) for t in range(12)])
    buf = rdb.Buffer(None, fields={"obs": rdb.Field(compress=codec, **options)})
    buf.extend(obs=values[:5], next_obs=values[1:6])
    for t in range(5, 11):
        buf.add(obs=values[t], next_obs=values[t + 1])
    found = everything(buf)
    assert min(map(psnr, found["obs"], values)) > 30
    assert np.array_equal(found["obs"][1:], found["next_obs"][:-1]) and len(buf.episodes()) == 1
    for row in (7, 0, 4):
        assert np.array_equal(buf.get(row)["obs"], found["obs"][row])


@CODECS
def test_a_frame_is_stored_once_and_quality_buys_precision(codec):
    def measured(quality, **more):
        buf = rdb.Buffer(None, fields={"obs": rdb.Field(compress=codec, quality=quality)})
        frames = np.stack([scene(t, 96, 128) for t in range(21)])
        buf.extend(obs=frames[:-1], **dict.fromkeys(more, frames[1:]))
        return buf.stats()["data_bytes"], psnr(everything(buf)["obs"], frames[:-1])

    (small, rough), (large, fine) = measured(40), measured(95)
    assert small < 0.7 * large < 20 * 96 * 128 * 3 / 5 and rough + 3 < fine
    assert measured(95, next_obs=True)[0] < 1.15 * large


@CODECS
def test_streams_do_not_disturb_each_other(codec, monkeypatch):
    monkeypatch.setattr(video, "_OPEN_ENCODER_BYTES", 3 << 20)  # Too little for them all.
    buf = rdb.Buffer(None, fields={"obs": rdb.Field(compress=codec)})
    times = np.arange(6)[:, None] + 100 * np.arange(5)
    for row in times:
        buf.extend(obs=[scene(t) for t in row], next_obs=[scene(t + 1) for t in row], stream=np.arange(5))
    assert min(map(psnr, everything(buf)["obs"], map(scene, times.ravel()))) > 30
    assert len(buf.episodes()) == 5


@CODECS
def test_views_read_what_rows_read(codec):
    buf = recording(codec)
    frames = everything(buf)
    window = buf.get([7], view=rdb.Window(4, pad=True))
    assert np.array_equal(window["obs"][0, :2], frames["obs"][7:9]) and not window["obs"][0, 2:].any()
    assert np.array_equal(buf.get([2], view=rdb.NStep(3, 1.0))["next_obs"][0], frames["next_obs"][4])
    picked = buf.get([1], view=rdb.Offsets({"obs": [-2, 0, 3]}))["obs"][0]
    assert np.array_equal(picked, frames["obs"][[0, 1, 4]])
    assert buf.get(np.empty(0, int))["obs"].shape == (0, 48, 64, 3)


@CODECS
def test_no_copy_loses_anything_more(codec, tmp_path):
    buf = recording(codec, 150, 120, tmp_path / "store")
    ids, frames = buf.ids(), everything(buf)
    kept = np.random.default_rng(0).random(120) < 0.5
    buf.remove(ids[~kept])  # Enough for a sweep, and many a key frame's row.
    expected = {name: values[kept] for name, values in frames.items()}
    buf.select(buf.ids()).save(tmp_path / "subset")
    buf.close()
    maintenance.repair(tmp_path / "store", tmp_path / "repaired")
    merged, lossless = rdb.Buffer(None), rdb.Buffer(None)
    lossless.add(step(0))
    lossless.clear()
    for target in (merged, lossless):
        target.merge(tmp_path / "store")
    pickled = copy.deepcopy(merged)
    for copied in (
        *(rdb.open(tmp_path / name) for name in ("store", "subset", "repaired")),
        merged,
        lossless,
        pickled,
    ):
        with copied:
            assert_same(everything(copied), expected)
    assert disk_bytes(tmp_path / "repaired") < expected["obs"].nbytes / 3


@CODECS
@pytest.mark.parametrize("stop", [4, 5])
@pytest.mark.parametrize("evict", ["oldest", "reservoir"])
def test_a_resumed_recording_has_the_same_pixels(codec, stop, evict, tmp_path):
    def go_on(buf):
        for t in range(stop, 30):
            buf.add(step(t))
        return everything(buf), [episode.ids for episode in buf.episodes()], buf.stats()["cuts"]

    with recording(codec, stop, 27 if evict == "oldest" else 3, tmp_path, evict=evict) as buf:
        buf.checkpoint()
        expected = go_on(buf)
    with rdb.open(tmp_path, checkpoint=1) as buf:
        assert_same(go_on(buf), expected)
    assert expected[2] == 0


def test_jpeg_files_are_kept_as_they_are(tmp_path):
    files = [simplejpeg.encode_jpeg(scene(t), 30) for t in range(4)]
    with rdb.Buffer(None, tmp_path, fields={"obs": rdb.Field(compress="jpeg")}) as buf:
        buf.add(obs=files[0], next_obs=files[1])
        buf.extend(obs=files[1:3], next_obs=[bytearray(files[2]), files[3]])
        assert np.array_equal(everything(buf)["obs"], [simplejpeg.decode_jpeg(file) for file in files[:3]])
        assert len(buf.episodes()) == 1
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("segments/*"))
    assert [stored.count(file) for file in files] == [1] * 4


def encoded_group(format, encoder, count, **options):
    context = av.CodecContext.create(encoder, "w")
    context.width, context.height, context.pix_fmt, context.time_base = 64, 64, "yuv420p", Fraction(1, 30)
    context.options = options
    pictures = [av.VideoFrame.from_ndarray(scene(t, 64), format="rgb24") for t in range(count)]
    for number, picture in enumerate(pictures):
        picture.pts = number
    packets = [bytes(packet) for picture in (*pictures, None) for packet in context.encode(picture)]
    return video.frames_of_group(format, context.extradata, packets, count, (64, 64, 3))


@pytest.mark.parametrize(
    ("format", "encoder", "options"),
    [
        ("h264", "libx264", {"bf": "3", "sc_threshold": "0"}),
        ("av1", "libsvtav1", {}),
        ("vp9", "libvpx-vp9", {}),
    ],
)
def test_groups_of_other_encoders_are_kept_as_they_are(format, encoder, options, monkeypatch):
    monkeypatch.setenv("SVT_LOG", "1")
    # Run by root, SVT-AV1 gives its caller's thread real-time priority for good, which starves other tests.
    with ThreadPoolExecutor(1) as thread:
        frames = thread.submit(encoded_group, format, encoder, 9, **options).result()
    buf = rdb.Buffer(None, fields={"obs": rdb.Field(compress="video")})
    buf.extend(obs=frames)
    assert buf.stats()["data_bytes"] < len(frames[0].payload) + 500
    buf.add(obs=scene(9, 64))
    buf.resize(6)
    for t in (8, 4, 9, 6):
        closeness = [psnr(buf.get(t)["obs"], scene(other, 64)) for other in range(10)]
        assert np.argmax(closeness) == t and max(closeness) > 28


@pytest.mark.parametrize("compress", [False, True, "jpeg", "video"])
@pytest.mark.parametrize("size", [(12, 16), (20, 21), (70, 64)])
def test_resize_scales_as_pillow_does(compress, size):
    def scaled(t):
        return np.array(Image.fromarray(scene(t)).resize(size[::-1], Image.Resampling.BILINEAR))

    first = {"stack_axis": 0, "compress": compress}
    buf = rdb.Buffer(None, fields={"obs/last": rdb.Field(compress=compress), "obs/first": rdb.Field(**first)})

    def observe(t):
        return {"last": scene(t), "first": np.stack([scene(t), scene(t + 1)]).transpose(0, 3, 1, 2), "x": t}

    for t in range(4):
        buf.add(obs=observe(t), next_obs=observe(t + 1), reward=0.0)
    batch = buf.get([1], view=rdb.NStep(2, 1.0), resize={"obs": size})
    assert (
        psnr(batch["obs"]["last"][0], scaled(1)) > 29 and psnr(batch["next_obs"]["last"][0], scaled(3)) > 29
    )
    assert psnr(batch["obs"]["first"][0, 1].transpose(1, 2, 0), scaled(2)) > 29
    assert batch["obs"]["x"].tolist() == [1]


@pytest.mark.skipif(not hasattr(av.video.reformatter.Interpolation, "FULL_CHR_H_INP"), reason="older PyAV")
@pytest.mark.parametrize("size", [(32, 32), (20, 21), (64, 16)])
def test_resize_keeps_sharp_colours_apart(size):
    tiles = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
    buf = rdb.Buffer(1)
    scaled = buf.get(buf.add(obs=tiles), resize={"obs": size})["obs"]
    expected = np.array(Image.fromarray(tiles).resize(size[::-1], Image.Resampling.BILINEAR), int)
    assert np.abs(scaled - expected).max() <= 4


class Later(rdb.View):
    def build(self, source, ids, rng):
        return {"obs": source.get(ids)["obs"]}


@needs_share
@CODECS
def test_resize_works_in_every_read(codec):
    def observe(t):
        return {"camera": scene(t), "achieved_goal": np.float32([t]), "desired_goal": np.float32([9])}

    buf, resize = rdb.Buffer(None, fields={"obs/camera": rdb.Field(compress=codec)}), {"obs/camera": (8, 10)}
    for t in range(8):
        buf.add(obs=observe(t), next_obs=observe(t + 1), reward=0.0, done=t == 7)
    expected = buf.get(buf.ids(), resize=resize)["obs"]["camera"]
    hindsight = rdb.Hindsight(lambda achieved, desired: (achieved == desired)[:, 0])
    with buf.loader(4, resize=resize) as loader, buf.share().connect() as connection:
        for batch in (
            next(loader),
            next(buf.epoch(4, resize=resize)),
            buf.select([1, 2]).sample(4, resize=resize),
            connection.sample(4, resize=resize),
            connection.get([3], resize=resize),
            *(buf.sample(4, view=view, resize=resize) for view in (None, Later(), hindsight)),
            buf.sample(4, view=[hindsight, rdb.NStep(2, 1.0)], sampler=rdb.Recent(5), resize=resize),
        ):
            assert np.array_equal(batch["obs"]["camera"], expected[batch.ids])
    for view in (rdb.Window(3, pad=True), [hindsight, rdb.Window(3, pad=True)]):
        padded = buf.get([6], view=view, resize=resize)["obs"]["camera"][0]
        assert np.array_equal(padded, [*expected[6:], np.zeros((8, 10, 3))])
    assert buf.sample(2)["obs"]["camera"].shape == (2, 48, 64, 3)


@needs_share
@CODECS
def test_a_connection_records_with_one_lossy_pass(codec):
    buf, alone = (rdb.Buffer(None, fields={"obs": rdb.Field(compress=codec)}) for _ in range(2))
    with buf, buf.share().connect() as connection:
        for t in range(20):
            for target in (connection, alone):
                target.add(obs=scene(t).transpose(2, 0, 1), next_obs=scene(t + 1).transpose(2, 0, 1))
        connection.flush()
        found = everything(buf)
    assert min(map(psnr, found["obs"], everything(alone)["obs"])) > (90 if codec == "jpeg" else 30)
    assert np.array_equal(found["obs"][0], alone.get(0)["obs"])  # Also the row that settles the fields.
    assert np.array_equal(found["obs"][1:], found["next_obs"][:-1])


@CODECS
def test_threads_record_and_read_at_once(codec):
    buf = rdb.Buffer(None, fields={"obs": rdb.Field(compress=codec)})

    def record(stream):
        for t in range(stream * 50, stream * 50 + 25):
            buf.add(obs=scene(t), t=t, stream=stream)
            buf.sample(2)

    threads = [threading.Thread(target=record, args=(stream,)) for stream in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    found = everything(buf)
    assert len(buf) == 75 and min(map(psnr, found["obs"], map(scene, found["t"]))) > 30


def png():
    Image.fromarray(scene(0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@CODECS
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: scene(0, 40), "shape"),
        (lambda: scene(0) / 255, "cannot hold"),
        (png, "not a JPEG file"),
        (lambda: simplejpeg.encode_jpeg(scene(0))[:700], "cannot be decoded"),
        (lambda: simplejpeg.encode_jpeg(scene(0, 40)), r"frames of shape \(48, 64, 3\)"),
    ],
)
def test_a_bad_frame_changes_nothing(codec, value, message):
    buf = recording(codec, 3)
    with refused(buf, rdb.SchemaError, f"'next_obs'.*{message}"):
        buf.add(step(3) | {"next_obs": value()})


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [
        ({"compress": "video"}, np.zeros((4, 8, 8), np.uint8), "stack_axis"),
        ({"compress": "video"}, np.zeros(8, np.uint8), "height, width"),
        ({"compress": "jpeg"}, np.zeros((8, 8), np.uint16), "compress=True"),
        ({"compress": "jpeg", "mutable": True}, None, "not mutable"),
        ({"compress": "jpeg", "quality": 0}, None, "from 1 to 100"),
        ({"compress": True, "quality": 50}, None, 'needs compress="jpeg"'),
        ({"compress": "png"}, None, "not 'png'"),
    ],
)
def test_a_field_that_cannot_be_lossy_is_refused(options, value, message):
    with pytest.raises(rdb.SchemaError, match=message):
        rdb.Buffer(5, fields={"obs": rdb.Field(**options)}).add(obs=value)


@pytest.mark.parametrize(
    ("resize", "error", "message"),
    [
        (
            {"reward": (8, 8)},
            rdb.SchemaError,
            r"'reward', which has no uint8 pictures.*\['obs', 'next_obs'\]",
        ),
        ({"obs": 8}, ValueError, "a height and a width"),
        ({"obs": (8, 0)}, ValueError, "each side"),
        ({"obs": (8, 1 << 20)}, ValueError, "at most"),
        ((8, 8), TypeError, "sizes by field"),
    ],
)
def test_a_bad_resize_is_refused(resize, error, message):
    with pytest.raises(error, match=message):
        recording("jpeg", 2).sample(1, resize=resize)


@CODECS
def test_a_damaged_frame_is_a_corruption_error(codec, tmp_path):
    recording(codec, path=tmp_path).close()
    [segment] = tmp_path.glob("segments/*")
    data = bytearray(segment.read_bytes())
    data[len(data) // 2] ^= 1
    segment.write_bytes(data)
    with rdb.open(tmp_path, readonly=True, verify=False) as buf, pytest.raises(rdb.CorruptionError):
        everything(buf)


@CODECS
def test_a_frame_that_is_wrong_under_a_good_checksum_is_refused_or_harmless(codec):
    buf, rng, refusals = recording(codec, 2), np.random.default_rng(0), 0
    plan = ReadPlan(("obs",), encoded=True)
    (key,), (later,) = buf._reader.read(buf.ids(), plan, None)["obs"]
    for _ in range(150):
        payload = bytearray(key.payload[: rng.choice([None, rng.integers(len(key.payload))])])
        for at in rng.integers(len(payload), size=rng.integers(4)) if payload else ():
            payload[at] = rng.integers(256)
        wrong = Frame(codec, key.identity, bytes(payload))
        try:
            row = buf.add(
                step(0) | {"obs": Frame(codec, later.identity, later.payload, wrong) if later.key else wrong}
            )
            assert buf.get(row)["obs"].shape == (48, 64, 3)
        except (rdb.CorruptionError, rdb.SchemaError):
            refusals += 1
    assert refusals > 20 and psnr(buf.get(1)["obs"], scene(1)) > 30


def test_without_the_extra_other_fields_are_read_and_the_error_names_it(tmp_path):
    recording("video", path=tmp_path / "store").close()
    program = """
        sys.modules["av"] = None
        with rdb.open(sys.argv[1] + "/store") as buf:
            buf.select(buf.ids()).save(sys.argv[1] + "/copy")
            print(buf.get([3], fields="reward")["reward"])
            buf.sample(1)
    """
    done = run_python(program, tmp_path)
    assert done.stdout == "[3.]\n" and 'pip install "replaydb[video]"' in done.stderr


def _team_step(form, t, start=0):
    """Agent 0 ends at step 1, and is then left out or is a placeholder. Pictures count from `start`."""
    agents = [0, 1, 2][form == "keys" and t > 1 :]

    def by_agent(value):
        return {a: value(a) for a in agents} if "keys" in form else np.stack([value(a) for a in agents])

    def view(a, t):
        picture = scene(start + 10 * a + t)
        return picture[..., 0] if "grey" in form else picture

    return {
        "obs": by_agent(lambda a: view(a, t if a or t < 2 else 50 + t)),
        "next_obs": by_agent(lambda a: view(a, t + 1)),
        "reward": by_agent(lambda a: 1.0),
        "terminated": by_agent(lambda a: a == 0 and t > 0),
    }


@CODECS
@pytest.mark.parametrize("form", ["keys", "placeholder keys", "axis", "grey axis"])
@pytest.mark.parametrize("reopens", [False, True])
def test_agents_with_cameras_end_apart(codec, form, reopens, tmp_path):
    fields = {"obs": rdb.Field(compress=codec, stack_axis=0 if "axis" in form else None)}
    buf = rdb.Buffer(100, tmp_path, fields=fields)
    for t in range(5):
        buf.add(_team_step(form, t, start=100 * (t == 4)))  # The last follows a reset.
        if reopens:
            buf.close()
            buf = rdb.Buffer(100, tmp_path)
    with buf:
        assert [len(episode) for episode in buf.episodes()] == [4, 1]
        batch, rows = buf.get([0], view=rdb.NStep(3, 0.5)), buf.get([1, 2])
        assert batch.discount.tolist() == [[0, 0.125, 0.125]]
        for agent, row in [(0, 0), (1, 1)]:
            at = agent if "keys" in form else (slice(None), agent)
            assert_same(batch["next_obs"][at][0], rows["next_obs"][at][row])


@CODECS
def test_three_agents_views_are_not_taken_for_colours(codec):
    with pytest.raises(rdb.SchemaError, match="stack_axis=0 if each agent"):
        rdb.Buffer(9, fields={"obs": rdb.Field(compress=codec)}).add(_team_step("grey axis", 0))
    assert (
        rdb.Buffer(9, fields={"obs": rdb.Field(compress=codec, shared=True)}).add(_team_step("grey axis", 0))
        == 0
    )

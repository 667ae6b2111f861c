import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import replaydb as rdb
from replaydb.cli._report import _pictures
from replaydb.cli._report._values import measure

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


class Page(HTMLParser):
    """The tags, and each section's text and images."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text, self.images, self.section = set(), [], {}, {}, "top"
        self.feed(html)
        self.text = {section: " ".join(text.split()) for section, text in self.text.items()}

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags |= {tag, *attributes}
        self.section = attributes.get("id", self.section)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "img":
            self.images.setdefault(self.section, []).append(base64.b64decode(attributes["src"].split(",")[1]))

    def handle_data(self, data):
        self.text[self.section] = f"{self.text.get(self.section, '')} {data}"


@pytest.fixture
def report(run, tmp_path):
    def report(source, *options):
        if isinstance(source, rdb.Buffer):
            source.save(tmp_path / "saved")
            source = tmp_path / "saved"
        run("report", source, "-o", tmp_path / "report.html", *options)
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return report


def test_the_page_has_each_part_and_needs_no_other_file(report, store):
    page = report(store)
    assert "40 whole episodes" in page.text["episodes"]
    assert "Return mean 12.5 Length mean 10" in page.text["episodes"]
    assert "reach 300 75.0% 10 10 7 100 25.0% 20 10" in page.text["partitions"]
    assert "obs float32 64 256 B 102 kB 0 0" in page.text["fields"]
    assert "reward all 400 rows min 1 mean 1.25 std 0.433 max 2" in page.text["values"]
    assert "gets 10.0% of the draws" in page.text["priorities"]
    assert "step 400" in page.text["checkpoints"]
    assert {section: len(images) for section, images in page.images.items()} == {
        "episodes": 2,
        "values": 4,
        "priorities": 1,
    }
    assert "sampled" not in page.text
    assert all(link.startswith("data:image/") for link in page.links)


def test_a_large_store_is_sampled_and_the_page_says_so(report, store):
    page = report(store, "--sample", 10)
    assert "random sample of the 400 rows" in page.text["sampled"]
    assert "sample of 10 rows" in page.text["values"]
    assert "A sample of 20 of the 40 whole episodes" in page.text["episodes"]
    assert "sampled" not in report(store, "--sample", 10, "--all").text


def test_names_stay_text(report):
    name = '<script>alert(1)</script>" onload="x $\\frac{$ {{7*7}}'
    buf = rdb.Buffer(None)
    for partition in (name, "other"):
        buf.extend(
            {name: np.zeros((9, 16, 16), np.uint8), "reward": [1] * 9, "done": [False] * 8 + [True]},
            partition=partition,
        )
    page = report(buf)
    assert not page.tags & {"script", "onload"}
    for section in ("episodes", "frames", "partitions", "fields", "values"):
        assert name in page.text[section]


def test_an_empty_store(report):
    assert "holds no rows" in report(rdb.Buffer(10, sampler=rdb.Prioritized())).text["top"]


def test_awkward_values(report):
    fields = {"note": rdb.Field(dtype=object), "cloud": rdb.Field(shape=(None, 3))}
    buf = rdb.Buffer(None, fields=fields, sampler=rdb.Prioritized(eps=0))
    buf.extend(
        reward=np.array([np.nan, np.inf, -np.inf, 1e308]),
        done=np.ones(4, bool),
        huge=np.array([-1.7e308, 1.7e308, 0, 0]),
        tiny=np.array([5e-324, 1e-323, 0, 0]),
        narrow=1 + np.arange(4) * 2.0**-52,
        count=np.array([0, 1, 2, 2**64 - 1], np.uint64),
        depth=np.full((4, 32, 32), np.nan, np.float16),
        z=np.array([3 + 4j] * 4),
        nothing=np.zeros((4, 0)),
        note=["a", None, 3, {}],
        cloud=[np.zeros((0, 3)), np.full((2, 3), np.nan), np.full((1, 3), 1e30), np.eye(3)],
        priority=0.0,
    )
    page = report(buf)
    assert "reward has 1 NaN and 2 infinite" in page.text["not-finite"]
    assert "Not drawn: 3 returns" in page.text["episodes"]
    assert "z magnitude · all 4 rows min 5 mean 5 std 0 max 5" in page.text["values"]
    assert "depth all 4 rows No finite value 4,096 NaN" in page.text["values"]
    assert "row 0 · 0 points" in page.text["clouds"]
    assert len(page.images["clouds"]) == 4


def test_running_and_partly_evicted_episodes_are_left_out(report):
    buf = rdb.Buffer(22)
    buf.extend(reward=np.ones((35, 2)) * [1, 3], terminated=np.arange(35) % 10 == 9)
    text = report(buf).text["episodes"]
    assert "1 whole episode. Left out: 1 still running and 1 with rows evicted or removed." in text
    assert "mean of its 2 values. Return mean 20" in text


def test_an_imported_dataset_has_returns(report, tmp_path):
    np.savez(tmp_path / "in.npz", rewards=np.ones(6), dones=np.arange(6) % 3 == 2)
    assert "2 whole episodes. Return mean 3" in report(rdb.import_from(tmp_path / "in.npz")).text["episodes"]


def test_a_strip_follows_one_episode(report):
    buf = rdb.Buffer(None, fields={"obs": rdb.Field(stack_axis=0, compress=True)})
    for step in range(8):
        stacks = np.zeros((2, 2, 16, 16), np.uint8)
        stacks[:, 1] = [[[step]], [[100 + step]]]
        buf.extend(obs=stacks, stream=[0, 1])
    shades = [Image.open(io.BytesIO(image)).getpixel((0, 0)) for image in report(buf).images["frames"]]
    assert shades == [*range(8), *range(100, 108)]


@pytest.mark.parametrize(
    ("shape", "declared", "newest"),
    [
        ((20, 24), {}, np.s_[:]),
        ((20, 24, 3), {}, np.s_[:]),
        ((4, 20, 24), {}, np.s_[-1]),
        ((20, 24, 4), {}, np.s_[..., -1]),
        ((3, 20, 24), {"stack_axis": 0}, np.s_[-1]),
        ((2, 20, 24, 3), {}, np.s_[-1]),
        ((20, 24, 9), {"stack_axis": -1, "stack_size": 3}, np.s_[..., 6:]),
    ],
)
def test_the_newest_frame_of_each_layout(shape, declared, newest):
    value = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    field = rdb.Field(shape=shape, dtype=np.uint8, **declared)
    assert _pictures.is_frames(field)
    np.testing.assert_array_equal(_pictures.newest_frame(value, field), value[newest])


def test_figures_and_bins_agree_with_numpy():
    values = np.random.default_rng(0).normal(1000, 3, 5000)
    found = measure(lambda: [values[:10], np.array([np.nan, -np.inf]), values[10:]])
    assert (found.nans, found.infinities, found.low, found.high) == (1, 1, values.min(), values.max())
    assert (found.mean, found.std) == pytest.approx((values.mean(), values.std()))
    np.testing.assert_array_equal(found.counts, np.histogram(values, len(found.counts))[0])
    assert measure(lambda: [np.array([-1.0, 2, 2])]).counts.tolist() == [1, 0, 0, 2]

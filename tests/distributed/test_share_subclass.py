"""A subclass's methods are called, with a rate limit too, and the limit counts what they really do."""

import threading

import pytest

import replaydb as rdb
from replaydb.distributed import RateLimit
from tests.distributed.share_support import how_many

LIMIT = RateLimit(samples_per_insert=1, tolerance=12, timeout=0)


class Negated(rdb.Buffer):
    def sample(self, batch_size, **options):
        batch = super().sample(batch_size, **options)
        batch["x"][:] *= -1
        return batch


class Pairs(rdb.Buffer):
    def sample(self):
        return tuple(rdb.Buffer.sample(self, 2)["x"].tolist())


class Unpacked(rdb.Buffer):
    def sample(self, batch_size):
        return super().sample(batch_size)["x"]


@pytest.mark.parametrize("limit", [None, LIMIT])
def test_everyone_samples_through_the_subclass(limit):
    with Negated(10) as buf, buf.share(rate_limit=limit).connect() as conn, buf.loader(2) as loader:
        buf.add(x=7)
        for batch in (buf.sample(2), buf.sample(batch_size=2), next(loader), conn.sample(2, fields="x")):
            assert batch["x"].tolist() == [-7, -7]
        if limit:
            assert how_many(lambda: buf.sample(1)) == 12 - 4 * 2


def test_a_sample_with_arguments_of_its_own_counts_what_it_draws():
    with Pairs(10) as buf:
        buf.share(rate_limit=LIMIT)
        buf.add(x=7)
        assert buf.sample() == (7, 7)
        assert how_many(buf.sample) == 12 // 2 - 1


@pytest.mark.parametrize(
    ("kind", "why"), [(Pairs, "does not take their arguments"), (Unpacked, "only a Batch")]
)
def test_connections_get_plain_batches_and_a_warning_if_the_subclass_cannot_serve_them(kind, why, caplog):
    with kind(10) as buf, buf.share().connect() as conn:
        buf.add(x=7)
        assert [conn.sample(1)["x"].tolist() for _ in range(2)] == [[7], [7]]
    assert caplog.text.count(why) == 1


def test_a_subclass_gets_the_options_that_a_connection_was_given():
    class Recording(rdb.Buffer):
        def sample(self, batch_size, **options):
            given.append(options)
            return super().sample(batch_size, **options)

        def get(self, ids, **options):
            given.append(options)
            return super().get(ids, **options)

        def update_priorities(self, ids, priorities):
            return super().update_priorities(ids, 2 * priorities)

    mixture = rdb.Mixture({rdb.Recent(1): 1, rdb.Uniform(): 1})
    given, calls = [], [
        {},
        {"replace": False, "partition": 0, "view": rdb.Offsets({"reward": [0]}), "beta": 0.5},
        {"mix": "equal", "sampler": mixture, "fields": ("reward",)},
        {"mix": {0: 1.0}, "view": [rdb.Window(1), rdb.NStep(1, 0.5)]},
    ]  # fmt: skip
    with Recording(10, sampler=rdb.Prioritized()) as buf, buf.share().connect() as conn:
        conn.add(reward=7.0)
        for options in calls:
            conn.sample(1, **options)
        assert conn.get([0], view=rdb.Window(1))["reward"].tolist() == [[7]]
        assert given == [*calls, {"view": rdb.Window(1)}]
        conn.update_priorities([0], [3.0])
        assert conn.priorities([0]) == 6


def test_a_connections_own_view_goes_without_the_subclass_and_says_so(caplog):
    class Plain(rdb.View):
        def build(self, source, ids, rng):
            return source.get(ids)

    with Negated(10) as buf, buf.share(rate_limit=LIMIT).connect() as conn:
        buf.add(x=7)
        assert conn.sample(2, view=Plain())["x"].tolist() == [7, 7]
        assert how_many(lambda: conn.sample(2, view=Plain())) == 12 // 2 - 1
        assert caplog.text.count("without Negated's sample: Hindsight, and their own views") == 1


class Mirrored(rdb.Buffer):
    """Stores each row twice, by calls to itself, and returns nothing."""

    def add(self, x):
        self.extend([x])

    def extend(self, values):
        super().extend(x=[*values, *(-x for x in values)])


def test_inserts_count_the_rows_that_the_subclass_stores(caplog):
    with Mirrored(100) as buf, buf.share(rate_limit=LIMIT).connect() as conn:
        assert buf.add(1) is buf.extend([2]) is None
        conn.extend(x=[3, 3, 3])
        assert conn.get(conn.ids())["x"].tolist() == [1, -1, 2, -2, 3, 3, 3]
        assert how_many(lambda: buf.add(4)) == (1 + 12 - 7) // 2
    assert "without Mirrored's add and extend" in caplog.text


def test_a_subclasss_loader_is_used_and_limited():
    class Values(Negated):
        def loader(self, batch_size):
            return (batch["x"].tolist() for batch in super().loader(batch_size, prefetch=8))

    with Values(10) as buf:
        buf.share(rate_limit=LIMIT)
        buf.add(x=7)
        loader = buf.loader(2)
        assert next(loader) == [-7, -7]
        assert how_many(lambda: next(loader)) == 12 // 2 - 1


def test_a_subclass_may_wait_for_another_thread_that_uses_the_buffer():
    class Refilled(rdb.Buffer):
        def sample(self, batch_size):
            adding = threading.Thread(target=lambda: self.add(x=1), daemon=True)
            adding.start()
            adding.join(10)
            return super().sample(batch_size)

    with Refilled(10) as buf, buf.share(rate_limit=LIMIT).connect() as conn:
        buf.add(x=1)
        buf.sample(1)
        assert len(buf) == 2
        conn.sample(1)
        assert len(buf) == 3


def test_an_error_in_a_subclasss_end_episode_reaches_the_connection_and_holds_nothing_up(tmp_path):
    class Fussy(rdb.Buffer):
        def end_episode(self, *arguments, **options):
            raise ValueError("too short")

    with Fussy(10, tmp_path) as buf, buf.share().connect() as conn:
        conn.extend(x=[0, 1])
        conn.end_episode()
        assert buf.checkpoint().rows == 2
        with pytest.raises(ValueError, match="too short"):
            conn.add(x=2)
        conn.add(x=2)
        assert [len(episode) for episode in conn.episodes()] == [2, 1]

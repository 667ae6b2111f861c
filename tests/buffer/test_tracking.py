"""`track`: objects come back in place and as they were, or an error names the key and none changes."""

import collections
import copy
import gc
import itertools
import json
import logging
import random
import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import replaydb as rdb
from replaydb._engine.saving.tracker import Tracker
from replaydb._store.format import parcel
from replaydb.maintenance import repair
from tests.buffer.support import assert_same, run_python
from tests.interrupting import interrupted

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")


def seen(value):
    """Everything about a value, as plain data to compare."""
    if hasattr(value, "state_dict"):
        return seen(value.state_dict())
    if isinstance(value, torch.Tensor):
        raw = value.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, value.stride(), value.requires_grad, raw
    if isinstance(value, np.ndarray | jax.Array):
        return type(value), value.dtype, value.shape, np.asarray(value).tobytes()
    if isinstance(value, dict):
        return type(value), [(key, seen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value).__name__, getattr(value, "maxlen", None), [seen(item) for item in value]
    return type(value), value


@pytest.fixture
def save(tmp_path):
    def save(**objects):
        with rdb.Buffer(9, tmp_path / "store") as buf:
            assert buf.track(**objects) is False
            buf.add(x=1)
            buf.checkpoint()

    return save


@pytest.fixture
def load(tmp_path):
    def load(**objects):
        with rdb.open(tmp_path / "store", readonly=True) as buf:
            assert buf.track(**objects) is True

    return load


def train(net, optimizer, scheduler=None, steps=3):
    for step in range(steps):
        first = next(net.parameters())

        def loss(step=step, first=first):
            optimizer.zero_grad()
            result = net(torch.arange(12).reshape(4, 3).to(first.dtype) - step).square().mean()
            result.backward()
            return result

        optimizer.step(loss)
        if scheduler:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))


def network(dtype=torch.float32, width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 1)).to(dtype)


LEARNERS = {
    "Adam": (torch.optim.Adam, lambda o: lr_scheduler.MultiStepLR(o, [1, 4, 4])),
    "NAdam": (torch.optim.NAdam, lambda o: lr_scheduler.LambdaLR(o, lambda n: 0.9**n)),
    "AdamW": (torch.optim.AdamW, lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20)),
    "Adafactor": (
        getattr(torch.optim, "Adafactor", torch.optim.Adagrad),  # It came with torch 2.5.
        lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    ),
    "RMSprop": (torch.optim.RMSprop, lambda o: torch.optim.swa_utils.SWALR(o, 0.001)),
    "LBFGS": (lambda p: torch.optim.LBFGS(p, 0.01, max_iter=2), lambda o: lr_scheduler.StepLR(o, 2)),
    "SGD": (
        lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [4]
        ),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", LEARNERS)
def test_a_fresh_learner_goes_on_as_the_saved_one(kind, dtype, save, load):
    def learner(seed):
        torch.manual_seed(seed)
        net = network(dtype)
        optimizer = LEARNERS[kind][0](net.parameters())
        return {"net": net, "optimizer": optimizer, "scheduler": LEARNERS[kind][1](optimizer)}

    old, new = learner(0), learner(1)
    train(**old)
    save(**old)
    load(**new)
    for each in (old, new):
        train(**each)
    assert seen(new["net"]) == seen(old["net"])
    assert seen(new["optimizer"]) == seen(old["optimizer"])


def test_a_scaler_a_lazy_module_and_the_layout_of_moments(save, load):
    def make():
        net = nn.Sequential(nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), nn.LazyLinear(2))
        optimizer = torch.optim.Adam(net[0].parameters())
        return {"net": net, "opt": optimizer, "scaler": torch.amp.GradScaler("cpu"), "idle": nn.LazyLinear(1)}

    old, new = make(), make()
    old["scaler"].scale(old["net"](torch.ones(1, 2, 3, 3)).sum()).backward()
    old["scaler"].step(old["opt"])
    old["scaler"].update(512.0)
    save(**old)
    load(**new)
    del old["idle"], new["idle"]
    assert seen(new) == seen(old)


DTYPES = ["bool", "uint8", "uint64", "float16", "bfloat16", "complex64", "float8_e4m3fn", "float8_e5m2fnuz"]


@pytest.mark.parametrize("name", DTYPES)
def test_every_bit_of_every_dtype_comes_back(name, save, load):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    array = (np.arange(256, dtype=np.uint8) % (2 if name == "bool" else 255)).view(dtype).reshape(2, -1)
    tensor = torch.from_numpy(array.view(np.uint8).copy()).view(getattr(torch, name))
    save(array=array, tensor=tensor, later={"array": array.copy(), "tensor": tensor[0, 1].clone()})
    new = {"array": np.zeros_like(array), "tensor": torch.zeros_like(tensor), "later": {}}
    load(**new)
    later = {"array": array, "tensor": tensor[0, 1]}
    assert seen(new) == seen({"array": array, "tensor": tensor, "later": later})


def spawned(generator):
    """`generator.spawn(1)[0]`, which came in NumPy 1.25."""
    return np.random.default_rng(generator.bit_generator._seed_seq.spawn(1)[0])


GENERATORS = {
    "PCG64": (np.random.default_rng, lambda g: [g.integers(9, dtype=np.uint32), spawned(g).random()]),
    "MT19937": (lambda s: np.random.Generator(np.random.MT19937(s)), lambda g: g.random()),
    "Philox": (lambda s: np.random.Generator(np.random.Philox(s)), lambda g: g.random()),
    "RandomState": (np.random.RandomState, lambda g: g.normal()),
    "Random": (random.Random, lambda g: g.gauss(0, 1)),
    "torch.Generator": (lambda s: torch.Generator().manual_seed(s), lambda g: torch.randn(1, generator=g)),
    "random": (lambda s: random.seed(s) or random, lambda g: g.gauss(0, 1)),
    "numpy.random": (lambda s: np.random.seed(s) or np.random, lambda g: g.normal()),
    "torch": (lambda s: torch.manual_seed(s) and torch, lambda g: g.randn(1)),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_generators_go_on(kind, save, load):
    make, draw = GENERATORS[kind]
    old = make(0)
    draw(old)
    save(rng=old)
    expected = [draw(old) for _ in range(3)]
    new = make(1)
    load(rng=new)
    assert [draw(new) for _ in range(3)] == expected


Step = collections.namedtuple("Step", "obs done")


def test_a_dict_becomes_what_was_saved_and_keeps_its_objects(save, load):
    def make():
        return {
            "step": 0, "best": None, "returns": [], "recent": collections.deque(maxlen=2), "seen": set(),
            "counts": collections.Counter(), "popped": 1, "history": np.empty((0, 2)), "last": None,
            "inner": {"net": network(), "alpha": nn.Parameter(torch.zeros(())), "w": [np.zeros(2)]},
            "jax": (jnp.zeros(2), 0), "hidden": torch.zeros(2),
        }  # fmt: skip

    old, new = make(), make()
    old.update(step=1 << 70, best=copy.deepcopy(network().state_dict()), history=np.ones((3, 2), "f4"))
    old.update(jax=(jnp.ones(2), jnp.int32(4)), hidden=None, last=Step(np.float32(2), True), added="x")
    old["best"] = dict(old["best"])
    old["returns"] += [1.0, np.float32(2)]
    old["recent"] += [np.ones(1), np.ones(2), np.ones(3)]
    old["seen"].add((1, "a"))
    old["counts"]["a"] += 2
    old["inner"]["w"][0] += 1
    old["inner"]["alpha"].data += 1
    del old["popped"]
    kept = [new["inner"], *new["inner"].values(), new["inner"]["w"][0], new["returns"], new["recent"]]
    save(state=old)
    load(state=new)
    assert seen(new) == seen(old)
    now = [new["inner"], *new["inner"].values(), new["inner"]["w"][0], new["returns"], new["recent"]]
    assert list(map(id, now)) == list(map(id, kept))


def test_values_that_began_as_one_and_have_parted_come_back_apart(save, load):
    def make():
        net, zeros, params, same = network(), np.zeros(2), {"w": jnp.zeros(2)}, np.zeros(1)
        state = {"m": zeros, "v": zeros, "params": params, "target": params, "a": same, "b": same}
        return {"net": net, "state": state | {"best": net.state_dict()}}

    old, new = make(), make()
    old["state"].update(m=np.ones(2), params={"w": jnp.ones(2)}, best=network().state_dict())
    old["state"]["a"] += 3
    save(**old)
    load(**new)
    assert seen(new) == seen(old)
    assert new["state"]["a"] is new["state"]["b"]


class Agent:
    """Its `load_state_dict` casts and broadcasts."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value[...] = state["value"]


def adam(net):
    return torch.optim.Adam(net.parameters())


MISFITS = {
    "a layer": (network, lambda: network(width=5), r"bad does not fit .*0\.weight"),
    "a missing layer": (network, lambda: network()[:1], r"bad does not fit .*2\.weight"),
    "a module's dtype": (network, lambda: network(torch.bfloat16), r"bad\['0.weight'\] .*bfloat16"),
    "parameters": (lambda: adam(network()), lambda: adam(network(width=5)), "parameter 0 has shape"),
    "their number": (lambda: adam(network()), lambda: adam(network()[:1]), r"groups have \[2\]"),
    "the optimizer": (lambda: adam(network()), lambda: torch.optim.SGD(network().parameters()), "Adam"),
    "a shape": (lambda: torch.ones(1), lambda: torch.zeros(3), r"float32\[3\], and was float32\[1\]"),
    "a dtype": (lambda: np.ones(2), lambda: np.zeros(2, int), "bad does not fit"),
    "in a dict": (lambda: {"a": [np.ones(2)]}, lambda: {"a": [np.zeros(3)]}, r"bad\['a'\]\[0\]"),
    "a longer list": (lambda: [np.ones(2)], lambda: [np.zeros(2), np.zeros(2)], "has 2 items, and had 1"),
    "a new object": (lambda: {"n": 1}, lambda: {"n": 0, "net": network()}, r"bad\['net'\]"),
    "a lost object": (lambda: {"net": network()}, dict, r"bad\['net'\]"),
    "a dict for a module": (network, dict, "bad does not fit"),
    "a list for a dict": (lambda: {"n": 1}, list, "bad does not fit"),
    "broadcasting": (lambda: Agent(np.ones(1)), lambda: Agent(np.zeros(3)), r"bad\['value'\]"),
    "a generator": (np.random.default_rng, lambda: Agent(np.zeros(1)), "PCG64"),
}


@pytest.mark.parametrize("kind", MISFITS)
def test_a_misfit_names_its_key_and_changes_nothing(kind, save, tmp_path):
    def others(value):
        net = network()
        return {"net": net, "optimizer": adam(net), "progress": {"step": value}, "w": np.full(2, value)}

    then, now, match = MISFITS[kind]
    old, new = others(1), others(0) | {"bad": now()}
    train(old["net"], old["optimizer"])
    save(**old, bad=then())
    before = seen(new)
    with rdb.open(tmp_path / "store") as buf:
        with pytest.raises(rdb.SchemaError, match=match):
            buf.track(**new)
        assert seen(new) == before
        buf.checkpoint()
        assert buf.track(**others(0), bad=then())


@pytest.mark.parametrize(
    "value",
    [3, "x", jnp.ones(2), object(), nn.Linear, {"a": [object()]}, {"a": torch.ones(2).to_sparse()}, json],
    ids=lambda value: type(value).__name__,
)
def test_what_could_not_be_restored_is_refused_at_once(value, tmp_path):
    with rdb.Buffer(9, tmp_path) as buf:
        with pytest.raises(rdb.SchemaError, match=r"^bad"):
            buf.track(good={}, bad=value)
        assert buf.checkpoint().tracked == []


def test_what_a_run_does_not_track_is_kept_until_it_is_dropped(save, tmp_path):
    save(a={"n": 1}, b={"n": 2}, c={"n": 3})
    with rdb.open(tmp_path / "store") as buf:
        a, b, c = {}, {}, {"n": 0}
        assert buf.track(a=a, c=None)
        buf.add(x=2)
        with pytest.warns(UserWarning, match="'b', 'c', which this run does not track"):
            buf.checkpoint()
        buf.add(x=3)
        assert sorted(buf.checkpoint().tracked) == ["a", "b", "c"]
        with pytest.warns(UserWarning, match="nothing for 'd'"):
            assert buf.track(b=b, d={})
        assert not buf.track(e={})
        buf.untrack("a", "c", "d", "e")
        assert buf.checkpoint_async().result().tracked == ["b"]
        assert (a, b, buf.track(c=c), c) == ({"n": 1}, {"n": 2}, False, {"n": 0})


def test_each_way_of_saving_has_the_state_as_of_the_call(tmp_path):
    def found(path, **options):
        with rdb.open(path, readonly=True, **options) as buf:
            weights = torch.zeros(2, dtype=torch.bfloat16)
            return buf.track(w=weights) and (weights[0].item(), buf.meta)

    weights, store, mirror = torch.ones(2, dtype=torch.bfloat16), tmp_path / "a", f"memory://{tmp_path.name}"
    with rdb.Buffer(9, store, mirror=mirror) as buf:
        buf.track(w=weights)
        buf.add(x=1)
        future = buf.checkpoint_async({"step": 1})
        weights += 1
        future.result()
        buf.save(tmp_path / "copy")
        buf.save(tmp_path / "rows", rows=1)
        weights += 1
        buf.checkpoint()
    repair(store, tmp_path / "repaired")
    with rdb.open(store, readonly=True, checkpoint=1) as buf:
        buf.save(tmp_path / "untracked")
    in_memory = rdb.Buffer(9)
    assert not in_memory.track(w=weights)
    in_memory.save(tmp_path / "memory")

    assert found(store, checkpoint=1) == found(tmp_path / "untracked") == (1, {"step": 1})
    assert found(tmp_path / "copy") == (2, {"step": 1})
    assert found(store) == found(mirror) == found(tmp_path / "repaired") == found(tmp_path / "memory")
    assert found(store) == (3, {})
    assert not found(tmp_path / "rows")
    assert json.loads((tmp_path / "repaired/checkpoints/000000001.json").read_text())["requires"] == [
        "tracked"
    ]


def test_closing_saves_nothing_unless_it_is_told_to(tmp_path, caplog):
    progress = {"step": 0}
    with caplog.at_level(logging.WARNING), rdb.Buffer(9, tmp_path) as buf:
        buf.track(progress=progress)
        buf.add(x=1)
    assert "1 new rows" in caplog.text
    for rows in (0, 1):
        with rdb.open(tmp_path) as buf:
            buf.track(progress=progress)
            assert (len(buf), progress) == (rows, {"step": rows})
            if not rows:
                buf.add(x=1)
            progress["step"] += 1
            buf.close(save=True)
    with rdb.open(tmp_path) as buf:
        assert buf.track(progress=progress)
        assert progress == {"step": 2}
    with pytest.raises(rdb.StateError, match="closed"):
        buf.track(progress=progress)


def test_an_agent_that_holds_its_buffer_frees_the_store_when_dropped(tmp_path):
    agent = Agent(np.zeros(1))
    agent.buf = rdb.Buffer(9, tmp_path, save_on_close=True)
    agent.buf.track(agent=agent)
    agent.buf.add(x=1)
    del agent
    gc.collect()
    with rdb.open(tmp_path) as buf:
        assert buf.checkpoints == []


def test_damaged_bytes_are_corruption_or_a_misfit():
    def make():
        state = {"q": collections.deque([1], 3), "s": {1}, "t": Step(torch.ones(2, 1), 1), "d": torch.half}
        return {"state": state, "w": np.ones((2, 3), ml_dtypes.float8_e5m2), "rng": np.random.default_rng(0)}

    tracker = Tracker()
    tracker.track(make(), None)
    tracker.restore(None, None)
    data = tracker.encode({"x": jnp.ones(2, jnp.bfloat16), "y": Step(1, 2)}, None)
    rng, outcomes = np.random.default_rng(0), collections.Counter()
    for at in range(len(data)):
        for damaged in (data[:at] + rng.bytes(1) + data[at + 1 :], data[:at]):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    parcel.plain_meta(damaged)
                    Tracker().track(make(), damaged)
            except (rdb.CorruptionError, rdb.SchemaError) as error:
                outcomes[type(error)] += 1
    assert outcomes[rdb.CorruptionError] > len(data)


def test_numpy_alone_tracks_and_reads_tensors(tmp_path):
    with rdb.Buffer(9, tmp_path) as buf, pytest.warns(UserWarning, match="tensors"):
        buf.track(net=network(), progress={"step": 4})
        buf.checkpoint([torch.tensor([1.5, -2]).to(kind) for kind in (torch.bfloat16, torch.float8_e4m3fn)])
    code = """
        with rdb.open(sys.argv[1]) as buf:
            progress = {}
            buf.track(progress=progress, rng=np.random)
            print(progress, [(a.dtype.name, a.tolist()) for a in buf.meta], sorted(buf.checkpoint().tracked))
        assert not {"torch", "jax", "ml_dtypes"} & set(sys.modules)
    """
    done = run_python(code, tmp_path)
    assert done.returncode == 0, done.stderr
    assert_same(done.stdout, f"{{'step': 4}} {[('float32', [1.5, -2.0])] * 2} ['net', 'progress', 'rng']\n")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_restores_all_or_none(tmp_path):
    def objects(value):
        return {"progress": {"step": value}, "weights": np.full(2, value), "returns": [value]}

    with rdb.Buffer(9, tmp_path) as buf:
        buf.track(**objects(1))
        buf.checkpoint()
    for at in itertools.count():
        with rdb.open(tmp_path, readonly=True) as buf:
            live = objects(0)
            was_stopped = interrupted(lambda live=live: buf.track(**live), at)
        assert repr(live) in (repr(objects(0)), repr(objects(1))), at
        if not was_stopped:
            break
    assert at > 50 and live["returns"] == [1]

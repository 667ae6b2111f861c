"""`restore`: meta in a template's types."""

import json
import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import replaydb as rdb
from tests.buffer.support import assert_same, run_python
from tests.marks import has

pytestmark = pytest.mark.filterwarnings("error:meta holds tensors")

OPTIMIZER = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adamw)(0.1))


@pytest.fixture
def through(tmp_path):
    def through(meta, template):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        with rdb.Buffer(9, path) as buf:
            buf.restore(meta)
            buf.checkpoint(meta)
        with rdb.open(path, readonly=True) as buf:
            return buf.restore(template)

    return through


def seen(tree):
    def leaf(value):
        if not isinstance(value, jax.Array):
            return type(value), value
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        return value.aval, np.asarray(jax.random.key_data(value) if is_key else value).tobytes()

    return jax.tree.structure(tree), list(map(leaf, jax.tree.leaves(tree)))


def agent(seed):
    params = FrozenDict(layer={"w": jnp.full((2, 3), seed + 0.5, jnp.bfloat16)}, scale=jnp.float32(seed))
    return {
        "train": TrainState.create(apply_fn=len, params=params, tx=OPTIMIZER),
        "keys": [jax.random.split(jax.random.key(seed, impl="rbg")), jax.random.PRNGKey(seed)],
        "weak": (jnp.asarray(seed + 1.0), jnp.full((2, 2), seed), jnp.asarray(0.0)),
        "small": jnp.full(2, seed, jnp.float8_e4m3fn),
        "model": nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(seed))),
        "nothing": None,
        "step": seed,
    }


def trained():
    state = agent(1)
    state["train"] = jax.jit(lambda train: train.apply_gradients(grads=train.params))(state["train"])
    moment = state["train"].opt_state[1].inner_state[0].mu["layer"]["w"]
    assert moment.dtype == "float32" or not has("jax", "0.6")  # Promoted, by an optax that is as new.
    state["weak"] = (*state["weak"][:2], jnp.bfloat16(2))
    return state


def test_a_pytree_comes_back_with_its_classes_dtypes_and_weak_types(through):
    state, template = trained(), agent(0)
    assert seen(through(state, template)) == seen(state)
    assert seen(template) == seen(agent(0))
    state["step"] = jnp.asarray(1)
    assert seen(through(state, jax.eval_shape(lambda: state))) == seen(state)


def test_a_tracked_dict_holds_pytrees(tmp_path):
    old, new = trained(), agent(0)
    first, old["rngs"], new["rngs"] = new["train"], nnx.Rngs(1), nnx.Rngs(0)
    for state in (old, new):
        with rdb.Buffer(9, tmp_path) as buf:
            buf.track(state=state)
            buf.checkpoint()
    assert seen(nnx.state(new.pop("rngs"))) == seen(nnx.state(old.pop("rngs")))
    assert seen(new) == seen(old)
    assert seen(first) == seen(agent(0)["train"])


@pytest.mark.parametrize("in_a_dict", [False, True])
def test_nnx_objects_are_restored_in_place(in_a_dict, tmp_path):
    def learner(seed, width=3):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(2, width, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), rngs

    def track(buf, model, optimizer, rngs):
        objects = {"optimizer": optimizer, "rngs": rngs, "model": model}
        return buf.track(agent=objects) if in_a_dict else buf.track(**objects)

    def train(model, optimizer, rngs):
        inputs = jax.random.normal(rngs(), (4, 2))
        gradients = nnx.grad(lambda own: own(inputs).sum())(model)
        optimizer.update(*([model] if has("flax", "0.11") else []), gradients)
        return seen(nnx.state((model, optimizer, rngs)))

    old, new, wider = learner(0), learner(1), learner(1, 4)
    with rdb.Buffer(9, tmp_path) as buf:
        assert not track(buf, *old)
        train(*old)
        buf.checkpoint()
    with rdb.Buffer(9, tmp_path) as buf:
        with pytest.raises(rdb.SchemaError, match="bias"):
            track(buf, *wider)
        assert seen(nnx.state(wider)) == seen(nnx.state(learner(1, 4)))
        assert track(buf, *new)
    assert train(*new) == train(*old)


def test_a_store_without_meta_gives_the_template_itself(tmp_path):
    template = (jnp.ones(2), {})
    assert rdb.Buffer(9).restore(template) is template
    with rdb.Buffer(9, tmp_path) as buf:
        assert buf.restore(template) is template
        buf.add(x=1)
        buf.sample(1)
    with rdb.open(tmp_path) as buf:
        assert len(buf) == 0  # As for a run that read `meta`.


def test_state_dicts_come_back_as_tensors(through):
    def learner():
        net = torch.nn.Linear(2, 2).bfloat16()
        return net, torch.optim.Adam(net.parameters())

    old, new = learner(), learner()
    old[0].weight.sum().backward()
    old[1].step()
    states = through([each.state_dict() for each in old], [each.state_dict() for each in new])
    assert not new[0].weight.equal(old[0].weight)
    for each, state in zip(new, states, strict=True):
        each.load_state_dict(state)
    assert new[0].weight.equal(old[0].weight)
    torch.testing.assert_close(new[1].state_dict()["state"], old[1].state_dict()["state"], rtol=0, atol=0)


def test_numpy_meta_takes_the_templates_types_where_no_value_changes(through):
    """Format 1 held every tensor so."""
    values = np.float32([1.5, -0.0, np.inf])
    template = [jnp.zeros(3, jnp.bfloat16), torch.zeros(3).to(torch.float8_e5m2), torch.zeros(3).double()]
    as_jax, *as_torch = through([values] * 3, template)
    assert (as_jax.dtype, [each.dtype for each in as_torch]) == (
        jnp.bfloat16,
        [torch.float8_e5m2, torch.double],
    )
    for result in (np.asarray(as_jax, np.float32), *(each.float().numpy() for each in as_torch)):
        assert_same(result, values)

    state = optax.adam(0.1).init({"w": jnp.ones(2)})
    assert seen(through(jax.device_get(state), state)) == seen(state)
    with pytest.raises(rdb.SchemaError, match=r"meta\[0\].*bfloat16\[1\], and was float32\[1\]"):
        through([np.float32([0.1])], [jnp.zeros(1, jnp.bfloat16)])


@pytest.mark.parametrize(
    ("meta", "template", "match"),
    [
        ({"w": jnp.ones(2)}, {"w": jnp.ones(3)}, r"meta\['w'\].*float32\[3\], and was float32\[2\]"),
        ({"w": jnp.ones(2, jnp.bfloat16)}, {"w": jnp.ones(2)}, r"meta\['w'\].*bfloat16"),
        ({"w": jnp.ones(2)}, {"v": jnp.ones(2)}, r"meta\['v'\]"),
        ({"w": jnp.ones(2), "v": 1}, {"w": jnp.ones(2)}, r"meta\['v'\]"),
        ({"w": jnp.ones(2)}, (jnp.ones(2),), "a tuple, and was a dict"),
        ((jnp.ones(2),), (jnp.ones(2), 1), "has 2 items, and had 1"),
        ([jax.random.key(0)], [jax.random.PRNGKey(0)], r"meta\[0\].*key"),
        (
            optax.adam(1).init(jnp.ones(1)),
            optax.sgd(1, 0.9).init(jnp.ones(1)),
            "TraceState.*ScaleByAdamState",
        ),
    ],
)
def test_a_template_that_does_not_fit_names_the_key(meta, template, match, through):
    with pytest.raises(rdb.SchemaError, match=match):
        through(meta, template)


def test_plain_meta_warns_once_of_tensors_and_gives_numpy_arrays(tmp_path):
    def requires(number):
        return json.loads((tmp_path / f"checkpoints/{number:09}.json").read_text())["requires"]

    meta = {
        "t": torch.ones(2, 3).T.bfloat16(),
        "j": optax.adam(1).init(jnp.ones(1))[0],
        "n": np.ones(1, "i1"),
    }
    with rdb.Buffer(9, tmp_path, keep=None) as buf, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        buf.checkpoint({"n": meta["n"]})
        assert_same(buf.checkpoint(np.ones(1, ml_dtypes.bfloat16)).meta, np.ones(1, "f4"))
        assert caught == []
        buf.checkpoint(meta)
        buf.checkpoint(meta)
        assert [(each.filename, "buf.track" in str(each.message)) for each in caught] == [(__file__, True)]
        adam = (np.zeros((), "i4"), np.zeros(1, "f4"), np.zeros(1, "f4"))
        assert_same(buf.meta, {"t": np.ones((3, 2), "f4"), "j": adam, "n": meta["n"]})
    assert (requires(1), requires(4)) == ([], ["tensors"])


def test_arrays_return_to_their_devices(tmp_path):
    code = """
        import os
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        import jax, jax.numpy as jnp
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        jax.config.update("jax_platforms", "cpu")
        split = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))
        with rdb.Buffer(9, sys.argv[1]) as buf:
            template = buf.restore([jax.device_put(jnp.zeros(4), split), None, jnp.zeros(1)])
            buf.checkpoint([template[0] + 1, jax.device_put(jnp.ones(1), jax.devices()[1]), jnp.ones(1)])
            spread, second, free = buf.restore(template)
        assert (spread.sharding, spread.tolist()) == (split, [1] * 4)
        assert (second.devices(), free.committed) == ({jax.devices()[1]}, False)
    """
    done = run_python(code, tmp_path)
    assert done.returncode == 0, done.stderr

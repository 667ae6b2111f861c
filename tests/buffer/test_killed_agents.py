"""An agent that is killed with SIGKILL, and started again, ends with the bits of one that was not."""

import pytest

import replaydb as rdb
from tests.buffer.support import run_python
from tests.systems import KILLED

TORCH = """
    import copy, hashlib, os, random, torch
    from torch import nn

    torch.set_num_threads(1)
    seed, die_at = int(sys.argv[2]), int(sys.argv[3])
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
    target = copy.deepcopy(net).bfloat16().eval()
    scale = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*net.parameters(), scale], 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    rng, run = np.random.default_rng(seed), {"step": 0, "obs": np.zeros(3, np.float32), "losses": []}

    with rdb.Buffer(40, sys.argv[1], sampler=rdb.Prioritized(), seed=seed) as buf:
        buf.track(net=net, target=target, scale=scale, optimizer=optimizer, schedule=schedule)
        buf.track(rng=rng, run=run, random=random, numpy=np.random, torch=torch)
        print(run["step"], flush=True)
        while run["step"] < 60:
            obs = run["obs"]
            best = int(net.eval()(torch.tensor(obs)[None]).argmax())
            action = random.randrange(2) if rng.random() < 0.3 else best
            run["obs"] = np.float32(0.9 * obs + action - 0.5 + np.random.normal(size=3))
            buf.add(obs=obs, action=action, reward=-abs(obs[0]), next_obs=run["obs"], terminated=False)
            batch = buf.sample(8, view=rdb.NStep(2, 0.9)).torch()
            with torch.no_grad():
                goal = batch["reward"] + batch.discount * target(batch["next_obs"].bfloat16()).amax(1)
            errors = scale * net.train()(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - goal
            loss = (batch.weights * errors**2).mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step(), schedule.step()
            buf.update_priorities(batch.ids, errors.detach().abs())
            run["losses"].append(loss.item())
            run["step"] += 1
            if run["step"] % 7 == 0:
                target.load_state_dict(net.state_dict())
            if run["step"] % 10 == 0:
                written = buf.checkpoint_async()
            if run["step"] == die_at:
                written.result()
                os.kill(os.getpid(), 9)
    tensors = [*net.state_dict().values(), *target.state_dict().values(), scale.detach()]
    print(hashlib.sha256(b"".join(t.double().numpy().tobytes() for t in tensors)).hexdigest(), run["losses"])
"""

JAX = """
    import hashlib, os, jax, jax.numpy as jnp, optax
    from flax.training.train_state import TrainState

    seed, die_at = int(sys.argv[2]), int(sys.argv[3])
    key = jax.random.key(seed)
    params = {"hidden": jax.random.normal(key, (3, 8), jnp.bfloat16), "out": jnp.zeros((8, 2))}
    optimizer = optax.adam(optax.linear_schedule(0.05, 0.001, 60))

    def q(params, obs):
        return jnp.tanh(obs @ params["hidden"]) @ params["out"]

    @jax.jit
    def act(params, key, obs):
        key, first, second = jax.random.split(key, 3)
        action = jax.random.categorical(first, q(params, obs))
        return key, action, 0.9 * obs + action - 0.5 + jax.random.normal(second, (3,))

    @jax.jit
    def learn(train, target, batch):
        def loss(params):
            goal = batch["reward"] + 0.9 * q(target, batch["next_obs"]).max(1)
            return jnp.mean((q(params, batch["obs"])[jnp.arange(8), batch["action"]] - goal) ** 2)

        train = train.apply_gradients(grads=jax.grad(loss)(train.params))
        return train, optax.incremental_update(train.params, target, 0.1)

    with rdb.Buffer(40, sys.argv[1], seed=seed) as buf:
        train = TrainState.create(apply_fn=q, params=params, tx=optimizer)
        train, target, key, obs = buf.restore((train, params, key, jnp.zeros(3)))
        print(train.step, flush=True)
        while train.step < 60:
            key, action, next_obs = act(train.params, key, obs)
            buf.add(obs=obs, action=action, reward=-abs(obs[0]), next_obs=next_obs)
            (train, target), obs = learn(train, target, dict(buf.sample(8).jax())), next_obs
            if train.step % 10 == 0:
                buf.checkpoint((train, target, key, obs))
            if train.step == die_at:
                os.kill(os.getpid(), 9)
    assert train.params["out"].any()
    arrays = map(np.asarray, jax.tree.leaves((train, target)))
    print(hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest())
"""


@pytest.mark.parametrize("program", [TORCH, JAX], ids=["torch", "jax"])
def test_a_killed_agent_resumes_bit_identically(program, tmp_path):
    unbroken = run_python(program, tmp_path / "unbroken", 0, -1)
    killed = run_python(program, tmp_path / "killed", 0, 36)
    resumed = run_python(program, tmp_path / "killed", 1, -1)  # Whatever is not restored now differs.

    assert (unbroken.returncode, unbroken.stderr) == (resumed.returncode, resumed.stderr) == (0, "")
    assert killed.returncode == KILLED
    assert resumed.stdout.splitlines() == ["30", unbroken.stdout.splitlines()[1]]
    with rdb.open(tmp_path / "unbroken") as first, rdb.open(tmp_path / "killed") as second:
        assert first.get(first.ids())["obs"].tobytes() == second.get(second.ids())["obs"].tobytes()

"""What release 1.1.0 of the TorchRL adapter saved loads whole, and goes on."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from replaydb.integrations.torchrl import TensorDictPrioritizedReplayBuffer
from tests.integrations.test_torchrl import assert_equal, steps

GOLDEN = Path(__file__).with_name("golden_torchrl")
BY_INDEX = [8, 9, 10, 3, 4, 5, 6, 7]
PRIORITIES = [4, 0.5, 6, 7, 8, 9, 10, 11]  # Oldest first.


def rows(start, stop):
    data, at = steps(start, stop), torch.arange(start, stop)
    data["hidden"] = torch.stack([at / 2, -at], dim=1).bfloat16()
    data["agents"] = TensorDict(action=at[:, None] + torch.arange(3), batch_size=[stop - start, 3])
    data["task"] = NonTensorStack(*(f"täsk {step}" for step in range(start, stop)))
    return data.set("td_error", at + 1.0)


def write():
    """Wrote the golden, in the working directory. Never run it again: add a folder for the next release."""
    buffer = TensorDictPrioritizedReplayBuffer(capacity=8, alpha=1, beta=0.5, eps=0.25, batch_size=500)
    buffer.extend(rows(0, 6))
    buffer.extend(rows(6, 11))
    for priority in (20.0, 0.5):  # The highest ever given is then no row's.
        buffer.update_priority(torch.tensor([4]), torch.tensor([priority]))
    buffer.sample()
    buffer.dumps("dumps")
    torch.save(buffer.state_dict(), "state_dict.pt")
    Path("buffer.pkl").write_bytes(pickle.dumps(buffer, 4))


def loaded(kind, folder):
    if kind == "pickle":
        return pickle.loads((folder / "buffer.pkl").read_bytes())
    buffer = TensorDictPrioritizedReplayBuffer(capacity=8, alpha=0.1, beta=0.1)
    if kind == "dumps":
        buffer.loads(folder / "dumps")
    else:
        buffer.load_state_dict(torch.load(folder / "state_dict.pt", weights_only=True))
    return buffer


@pytest.mark.parametrize("kind", ["dumps", "state_dict", "pickle"])
def test_it_loads_and_goes_on(kind, tmp_path):
    folder = shutil.copytree(GOLDEN, tmp_path / "run")
    buffer = loaded(kind, folder)
    assert (len(buffer), buffer.write_count, buffer.batch_size) == (8, 11, 500)
    assert (buffer.sampler.alpha, buffer.sampler.beta) == (1, 0.5)
    assert_equal(buffer[:], rows(0, 11)[BY_INDEX].set("index", torch.arange(8)).to("cpu"))
    assert buffer.buffer.priorities(buffer.buffer.ids()).tolist() == PRIORITIES

    assert buffer.extend(rows(11, 12), update_priority=False).tolist() == [3]
    priorities = [*PRIORITIES[1:], 20]
    assert buffer.buffer.priorities(buffer.buffer.ids()).tolist() == priorities
    torch.manual_seed(0)
    batch = buffer.sample()
    step = batch["observation"][:, 0].long()
    assert (set(step.tolist()), batch["index"].tolist()) == (set(range(4, 12)), (step % 8).tolist())
    weights = ((torch.tensor(priorities)[step - 4] + 0.25) / 0.75) ** -0.5
    torch.testing.assert_close(batch["priority_weight"], weights)

    buffer.dumps(folder / "dumps")
    assert loaded("dumps", folder)[:]["observation"][:, 0].tolist() == [8, 9, 10, 11, 4, 5, 6, 7]

import numpy as np
import pytest

import replaydb as rdb

torch = pytest.importorskip("torch")

from replaydb.integrations.torch import ReplayDataset  # noqa: E402


@pytest.mark.parametrize("context", [None, "spawn"])
def test_a_dataset_draws_from_a_subset(tmp_path, context):
    with rdb.Buffer(None, tmp_path) as buf:
        buf.extend(x=np.arange(100))
        with pytest.raises(ValueError, match="only of a read-only store"):
            ReplayDataset(buf.select([0]), 8)
    with rdb.open(tmp_path, readonly=True) as buf:
        dataset = ReplayDataset(buf.select(np.arange(0, 100, 10)), 50, batches=4, view=rdb.Window(2))
        loader = torch.utils.data.DataLoader(
            dataset, batch_size=None, num_workers=int(bool(context)), multiprocessing_context=context
        )
        torch.manual_seed(0)
        passes = [torch.cat([batch["x"] for batch in loader]) for _ in range(1 if context else 2)]
    assert {tuple(row) for row in passes[0].tolist()} == {(x, x + 1) for x in range(0, 100, 10)}
    assert context or not torch.equal(*passes)

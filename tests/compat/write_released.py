"""Wrote `released-1.1`, with release 1.1.0. Never run it again: add a folder for the next.

It holds the rows of `released`, and a pickle of every class. It writes to the working directory.
"""

import copyreg
import os
import pickle
from pathlib import Path, PosixPath

from tests.compat import test_hdf5_items, test_mtrl, test_multi_agent, test_multi_env, test_replay_memory


def buffers():
    buffer = test_hdf5_items.filled("hdf5_items", range(6))
    buffer.update_data("score", [3], [-1.0])
    buffer.dump()
    yield "hdf5_items/buffer.pkl", buffer

    buffer = test_mtrl.filled(range(11))
    buffer.save("mtrl", 0, -1)
    yield "mtrl/buffer.pkl", buffer

    buffer = test_multi_agent.filled(range(11))
    buffer.save("multi_agent", 11)
    yield "multi_agent/buffer.pkl", buffer

    buffer = test_multi_env.filled({105: range(5), -1: [7]}, size=3)
    buffer.write_buffer("multi_env")
    yield "multi_env/buffer.pkl", buffer

    for name, rows in test_replay_memory.RELEASED_ROWS.items():
        memory = test_replay_memory.filled([rows[-1], *rows], capacity=4, name=name)
        memory.save("replay_memory")
        yield f"replay_memory/{name}.pkl", memory


if __name__ == "__main__":
    # So that the folder can move.
    copyreg.pickle(PosixPath, lambda path: (Path, (os.path.relpath(path),)))
    for file, saved in buffers():
        Path(file).write_bytes(pickle.dumps(saved, 4))

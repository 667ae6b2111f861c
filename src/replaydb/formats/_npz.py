"""Plain `.npz` files, as `numpy.savez` writes them: an array for each field, read and written in blocks."""

import itertools
import json
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from replaydb.formats._excerpt import Excerpt, Exporter
from replaydb.formats._shapes.home_made import home_made
from replaydb.formats._table import AGENT_NAMES, PRESENCE_COLUMN, ROLES
from replaydb.formats._table_export import Array, arrays
from replaydb.formats._trees.npy import is_npz


def _write(excerpt: Excerpt, target: Path, dest: Path) -> None:
    fields = arrays(excerpt, {name: name for name in excerpt.fields}, has_flags=excerpt.has_every_flag)
    extras = [Array.of(ROLES, json.dumps(excerpt.declared_roles))] if excerpt.declared_roles else []
    if presences := excerpt.presences():
        extras.append(Array.of(PRESENCE_COLUMN, np.stack(list(presences.values()), axis=1)))
        extras.append(Array.of(AGENT_NAMES, json.dumps(list(presences))))
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for array in itertools.chain(fields, extras):
            with archive.open(array.name + ".npy", "w", force_zip64=True) as member:
                header = {
                    "descr": npy.dtype_to_descr(array.dtype),
                    "fortran_order": False,
                    "shape": array.shape,
                }
                npy.write_array_header_1_0(member, header)
                for block in array.blocks:
                    member.write(block.tobytes())


IMPORTER = home_made("npz", "a .npz file with an array for each field", is_npz)
EXPORTER = Exporter("npz", lambda dest: dest.suffix.lower() == ".npz", _write)

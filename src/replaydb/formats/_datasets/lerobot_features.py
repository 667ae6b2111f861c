"""What each exported field is called in a LeRobot dataset, and how its rows are laid out in Parquet."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaydb.formats._columns import leaves, renamed
from replaydb.formats._datasets.exported_steps import Camera, as_camera, cameras_of, own_fields, step_roles
from replaydb.formats._datasets.lerobot_meta import COUNTERS, field_name
from replaydb.formats._excerpt import Excerpt, check_text, fixed_shape, unfit
from replaydb.formats._media.parquet import arrow
from replaydb.formats._source import warn
from replaydb.schema import is_object, is_ragged

_ROLE_KEYS = {
    "obs": "observation",
    "next_obs": "next/observation",
    "action": "action",
    "reward": "next/reward",
    "done": "next/done",
    "terminated": "next/terminated",
    "truncated": "next/truncated",
}
_MOST_AXES = 5
_DEPTH_UNITS = {"uint16": "mm", "float32": "m"}


@dataclass
class Column:
    """`about` is its entry among the features of `info.json`."""

    key: str
    name: str | None
    about: dict[str, Any]
    camera: Camera | None = None

    @property
    def dtype(self) -> str:
        return str(self.about["dtype"])

    def array(self, values: Any) -> Any:
        """For an image, `values` are files."""
        pa, shape = arrow(), self.about["shape"]
        if self.dtype == "image":
            kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
            return pa.array([{"bytes": file} for file in values], kind)
        if self.dtype == "string":
            return pa.array(check_text(str(self.name), values), pa.string())
        if self.dtype == "language":
            try:
                return pa.array(values, _language_type(self.key))
            except (pa.ArrowException, TypeError, ValueError) as error:
                raise unfit(
                    str(self.name), f"it is not as LeRobot's language columns are ({error})"
                ) from None
        array = pa.array(np.ravel(values))
        if len(shape) == 1:
            return array if shape == [1] else pa.FixedSizeListArray.from_arrays(array, shape[0])
        for length in reversed(shape):
            array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, length, dtype=np.int32), array)
        return array


def _language_type(key: str) -> Any:
    pa = arrow()
    time = [("timestamp", pa.float32())] if key == "language_persistent" else []
    texts = [(name, pa.string()) for name in ("role", "content", "style")]
    return pa.list_(
        pa.struct([*texts, *time, ("camera", pa.string()), ("tool_calls", pa.list_(pa.string()))])
    )


def has_counters(excerpt: Excerpt) -> bool:
    """Whether the fields that bear the names of LeRobot's counters came from it."""
    return all(name in excerpt.buf.fields for name in ("frame_index", "episode_index", "task_index"))


def has_task_field(excerpt: Excerpt) -> bool:
    return "task" in excerpt.fields and is_object(excerpt.fields["task"])


def columns_of(excerpt: Excerpt, video: bool) -> list[Column]:
    known = {field_name(key): (key, own) for key, own in excerpt.lerobot_info.get("features", {}).items()}
    by_key = dict(known.values())
    cameras, roles = cameras_of(excerpt), step_roles(excerpt)
    replaced = COUNTERS * has_counters(excerpt) + ("task",) * has_task_field(excerpt)
    names = [name for name in own_fields(excerpt) if name not in replaced]
    if following := [name for name in leaves(cameras, roles.get("next_obs")) if name not in known]:
        warn(f"Left out {', '.join(map(repr, following))}: LeRobot's policies take every camera as an input.")
        excerpt.advance(len(excerpt.ids) * len(following))
    columns: dict[str, Column] = {}
    for name in (name for name in names if name not in following):
        key = known[name][0] if name in known and name not in COUNTERS else _key(name, roles, name in cameras)
        if key in columns:
            raise unfit(name, f"as {key!r}, it would clash with the field {columns[key].name!r}")
        columns[key] = _column(excerpt, name, key, by_key.get(key, {}), cameras.get(name), video)
    for key in COUNTERS:
        about = {"dtype": "float32" if key == "timestamp" else "int64", "shape": [1], "names": None}
        columns[key] = Column(key, None, about)
    return list(columns.values())


def _key(name: str, roles: dict[str, str], is_camera: bool) -> str:
    """LeRobot's policies find their inputs by these names."""
    key = renamed(name, {roles[role]: own for role, own in _ROLE_KEYS.items() if role in roles})
    key = key.replace("/", ".")
    if key in ("observation", "next.observation"):
        return f"{key}.{'image' if is_camera else 'state'}"
    if is_camera and not key.startswith("observation.image"):
        return "observation.images." + key.removeprefix("observation.").removeprefix("images.")
    if key in (*COUNTERS, "task"):
        warn(f"{name!r} was written as 'recorded.{key}', since LeRobot makes its own {key}.")
        return f"recorded.{key}"
    return key


def _column(
    excerpt: Excerpt, name: str, key: str, was: dict[str, Any], camera: Camera | None, video: bool
) -> Column:
    field = excerpt.fields[name]
    shape = list(fixed_shape(field)) or [1]
    if is_object(field):
        dtype = "language" if key in ("language_persistent", "language_events") else "string"
        return Column(key, name, {"dtype": dtype, "shape": [1], "names": None})
    if is_ragged(field) or 0 in shape or len(shape) > _MOST_AXES:
        raise unfit(name, f"LeRobot needs a fixed shape that is not empty, of up to {_MOST_AXES} axes")
    if field.dtype.kind not in "biuf" or field.dtype.itemsize > 8:
        raise unfit(name, f"LeRobot cannot hold {field.dtype}")
    is_depth = shape[2:] == [1] and field.dtype.name in _DEPTH_UNITS
    is_picture = len(shape) == 3 and shape[2] in (1, 3, 4) and field.dtype == np.uint8
    if camera is None and was.get("dtype") in ("image", "video") and (is_depth or is_picture):
        camera = as_camera(excerpt, name)
    if camera is None:
        names = was.get("names") if was.get("shape") == shape else None
        return Column(key, name, {"dtype": field.dtype.name, "shape": shape, "names": names})
    can_be_video = field.dtype == np.uint8 and camera.size.channels in (1, 3)
    is_video = can_be_video and (video or (field.compress == "video" and camera.size.channels == 3))
    if is_video and (key in (".", "..") or set(key) & set("\0\\:")):
        raise unfit(name, "its name cannot be a folder's")
    about: dict[str, Any] = {
        "dtype": "video" if is_video else "image",
        "shape": [*camera.size[:2], 3 if is_video else camera.size.channels],
        "names": ["height", "width", "channels"],
    }
    if is_depth:
        unit = (was.get("info") or {}).get("depth_unit") if was["dtype"] == "image" else None
        about["info"] = {"is_depth_map": True, "depth_unit": unit or _DEPTH_UNITS[field.dtype.name]}
    return Column(key, name, about, camera)


def hub_metadata(columns: list[Column]) -> dict[str, str]:
    """What tells Hugging Face's readers which columns hold pictures."""
    features = {column.key: {"_type": "Image"} for column in columns if column.dtype == "image"}
    return {"huggingface": json.dumps({"info": {"features": features}})} if features else {}

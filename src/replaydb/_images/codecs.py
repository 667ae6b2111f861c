"""The lossy codecs, by the name that `Field(compress=)` and a store know them by."""

from replaydb._images import jpeg, video
from replaydb._images.frame import Codec

CODECS: dict[str, Codec] = {"jpeg": jpeg, "video": video}

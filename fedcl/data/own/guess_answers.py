"""The names by which masks, survival times and several labels are recognised."""

from collections.abc import Callable, Sequence
from typing import Any

from fedcl.data.naming import column_key
from fedcl.data.own import images, mask_folders
from fedcl.data.own.options import FileOptions

MASKS = ("mask", "masks", "segmentation", "seg", "annotation")
EVENTS = ("event", "died", "death", "dead", "deceased", "status", "relapse", "observed", "e")
DURATIONS = ("duration", "time", "days", "weeks", "months", "years", "survival", "futime", "t")
_FILLERS = {"to", "until", "in", "of", "os", "overall", "follow", "up", "followup", "vital"}


def masks_in_folder(options: FileOptions) -> str | None:
    """What a folder's masks go by, if the user has said so or half of its images are masks."""
    if options.label:
        return options.one_label if mask_folders.names_masks(options) else None
    root = options.path
    files = [path for path in images.walk(root) if path.suffix.lower() in images.SUFFIXES]
    for name in (*MASKS, "label"):
        if any(mask_folders.is_mask(path, root, name) for path in files):
            pairs = mask_folders.find_pairs(root, name, strict=False)
            if 4 * sum(map(len, pairs.values())) > len(files):
                return name
    return None


def from_columns(
    columns: Sequence[str], is_flag: Callable[[str], bool], is_duration: Callable[[str], bool]
) -> dict[str, Any]:
    """The keys of `data` for one event with one duration, or for several labels, or else none."""
    events = [name for name in columns if _is_named(name, EVENTS) and is_flag(name)]
    durations = [name for name in columns if _is_named(name, DURATIONS) and is_duration(name)]
    if len(events) == len(durations) == 1:
        return {"event": events[0], "duration": durations[0]}
    labels = [name for name in columns if "label" in column_key(name).split() and is_flag(name)]
    return {"label": labels} if len(labels) > 1 else {}


def _is_named(column: str, names: Sequence[str]) -> bool:
    """Whether the column's name has one of these words, and none that is foreign to survival."""
    words = set(column_key(column).replace(".", " ").split())
    return not words.isdisjoint(names) and words <= {*EVENTS, *DURATIONS, *_FILLERS}

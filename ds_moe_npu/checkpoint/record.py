"""What each file of a checkpoint says about itself, so that one which does not belong is noticed.

The record is an attribute of the saved dict, as a state dict's `_metadata` is. So DeepSpeed sees no new key or file.
"""

import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from ds_moe_npu.log import warn_once

_ATTRIBUTE = "ds_moe_npu_record"
Place = tuple[int, int]  # an ep_size, and a rank in that group


class MisfitError(ValueError):
    """The files are readable, but do not belong together or to this job."""


class OtherValuesError(MisfitError):
    """Master weights do not round to the saved ones. Either is of another step, or a script has changed the weights."""


class Record(NamedTuple):
    save: str  # random, and the same in all files of one save
    step: int
    file: str = ""  # the name that it was saved under
    placement: list[Place | None] | None = None  # Not in expert files. The writer's in each layer that is trained.
    # In the model file. For each layer's prefix, the shapes of one expert's weights, be they saved or left out.
    experts: dict[str, dict[str, tuple[int, ...]]] | None = None
    # In the model file of a pipeline stage without experts. The file of each layer, with its weights' prefix.
    layer_files: dict[str, str] | None = None

    def put_on(self, state: dict[str, Any]) -> dict[str, Any]:
        marked = OrderedDict(state)
        vars(marked).update(getattr(state, "__dict__", {}), **{_ATTRIBUTE: self._asdict()})
        return marked


def record_of(state: object) -> Record | None:
    """None for a file of stock DeepSpeed or of release 0.1.0."""
    values = getattr(state, _ATTRIBUTE, None)
    return values and Record(**{key: values[key] for key in Record._fields if key in values})


def check_belongs(path: Path, state: object, model_state: dict[str, Any]) -> None:
    """Raise unless this file was saved under its present name, and together with the model file.

    A script that builds a file's dict anew drops its record. Such a file has to be taken on trust.
    """
    own, model = record_of(state), record_of(model_state)
    if own is None:
        if model:
            warn_once(f"files in {path.parent} were edited or copied in, so they may not be of the model file's step.")
        return
    step = model.step if model else model_state.get("global_steps", own.step)
    if own.save != model.save if model else own.step != step:
        raise MisfitError(
            f"{path} is of another save (step {own.step}) than the model file (step {step}). A save over this tag was "
            "cut short, or files were copied in. Restore the tag's files, or use another tag."
        )
    _check_name(path, own.file)


def check_archive_name(path: Path) -> None:
    """What a file without a record allows: torch names the folder inside its zip archives after the file."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            name = archive.namelist()[0].partition("/")[0]
        if name.endswith("_states"):
            _check_name(path, f"{name}.pt")


def _check_name(path: Path, saved_as: str) -> None:
    if re.findall(r"_\d+", saved_as) != re.findall(r"_\d+", path.name):
        raise MisfitError(f"{path} was saved as {saved_as}. Give the checkpoint's files their names back.")

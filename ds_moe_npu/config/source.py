"""Finding and parsing a ds_config, in any of the forms that it is handed around in."""

import base64
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hjson

Source = Mapping[str, Any] | str | os.PathLike[str]
MAX_DEPTH = 32
MAX_VALUES = 100_000
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or contains itself. Keep such data out of the ds_config."
_STRAY_BYTE = "\N{REPLACEMENT CHARACTER}"
_SAVE = "Save the file as UTF-8."


def read_ds_config(source: Source) -> dict[str, Any]:
    """A whole ds_config from a dict, a path, JSON text or base64. Text is Hjson, as it is for DeepSpeed."""
    if isinstance(source, Mapping):
        config = dict(source)
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(f"A ds_config is a dict, a path, JSON text or base64, not {type(source).__name__}.")
    elif isinstance(source, os.PathLike) or os.path.exists(source):
        encoding = json.detect_encoding(Path(source).read_bytes())
        # Only parsing tells whether a stray byte is in a comment, where it does no harm.
        config = _parse(Path(source).read_text(encoding, errors="replace"), os.fspath(source))
    elif "{" in (text := source if "{" in source else _from_base64(source)):
        config = _parse(text, "The ds_config text")
    else:
        raise FileNotFoundError(f"The ds_config {source!r} is no existing file, nor JSON text, nor base64 of it.")
    if any(itertools.islice(entries(config), MAX_VALUES, None)):
        raise ValueError(f"The ds_config has more than {MAX_VALUES:,} values. Keep such data out of it.")
    return config


def named_on_command_line(argv: Sequence[str]) -> str | None:
    """The value of `--deepspeed_config`, or else of Trainer's `--deepspeed`, which elsewhere is a bare flag."""
    values = {}
    for word, following in zip(argv, [*argv[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        values[flag] = value if equals else following
    trainer = values.get("--deepspeed", "")
    is_config = not trainer.startswith("-") and (trainer.lower().endswith("json") or "{" in trainer)
    return values.get("--deepspeed_config") or (trainer if is_config else None)


def entries(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every value in nested sections and lists, with the keys that lead to it."""
    is_list = isinstance(value, list | tuple)
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value) if is_list else ():
        if len(keys) >= MAX_DEPTH:
            raise ValueError(f"The ds_config's {keys[0]!r} {_TOO_DEEP}")
        yield (*keys, str(key)), item
        yield from entries(item, (*keys, str(key)))


def _from_base64(text: str) -> str:
    try:
        return base64.urlsafe_b64decode(text).decode()
    except ValueError:
        return ""


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(f"the key {repeated[0]!r} appears twice")
    return dict(pairs)


def _parse(text: str, origin: str) -> dict[str, Any]:
    if not text.strip():
        raise ValueError(f"{origin} is empty.")
    stray = _STRAY_BYTE in text
    try:
        config = hjson.loads(text, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise ValueError(f"{origin} {_TOO_DEEP}") from None
    except (ValueError, IndexError) as error:
        hint = f". It also has bytes that are not UTF-8. {_SAVE}" if stray else ""
        raise ValueError(f"{origin} is not a valid ds_config: {error}{hint}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{origin} is not a valid ds_config: it must be one JSON object.")
    for keys, value in entries(config) if stray else ():
        if _STRAY_BYTE in keys[-1] or (isinstance(value, str) and _STRAY_BYTE in value):
            raise ValueError(f"{origin} has bytes that are not UTF-8 in {'.'.join(keys)!r}. {_SAVE}")
    return config

"""The file of a saved model: a ZIP archive of one JSON document and the NumPy arrays that it refers to."""

import io
import json
import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ppojax.analysis.storage.labels import State
from ppojax.runtime.files import write_atomically

FORMAT_NAME = "ppojax-model"
FORMAT_VERSION = 3  # the newest; a model is written in the oldest version that can hold it
ZIP_SIGNATURE = b"PK"

_DOCUMENT_NAME = "model.json"
_ARRAY_KEY = "$array"
_FLOAT_KEY = "$float"  # JSON has no NaN or infinity
_COMPRESSION_LEVEL = 1  # floats hardly compress, so a higher level only takes longer


def check_format(state: State, source: str) -> None:
    """Raise ValueError, naming `source`, unless `state` is a model in a format version that this release reads."""
    if not isinstance(state, dict) or state.get("format") != FORMAT_NAME:
        raise ValueError(f"{source} is not a saved ppojax model: its format is not {FORMAT_NAME!r}")
    if state.get("version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{source} has format version {state.get('version')!r}, and this release of ppojax reads versions "
            f"1 to {FORMAT_VERSION}; upgrade ppojax"
        )


def _extract_arrays(node: object, key_path: str, arrays: dict[str, np.ndarray]) -> object:
    """Return `node` as standard JSON. Each array moves to `arrays`, under a member name made from its `key_path`."""
    match node:
        case np.ndarray():
            member_name = f"{key_path}.npy"
            arrays[member_name] = node
            return {_ARRAY_KEY: member_name}
        case float() if not math.isfinite(node):
            return {_FLOAT_KEY: str(node)}
        case None | int() | float() | str():
            return node
        case list():
            return [_extract_arrays(item, f"{key_path}/{index}", arrays) for index, item in enumerate(node)]
        case dict():
            return {key: _extract_arrays(item, f"{key_path}/{key}", arrays) for key, item in node.items()}
    raise TypeError(
        f"the model cannot be saved, because its labels, index or formula hold {node!r}, of type "
        f"{type(node).__name__} (at {key_path}); convert such values to text or numbers, and fit again"
    )


def write_archive(state: State, path: Path) -> None:
    """Write `state` to `path` atomically. Equal states give equal files, since no member has a timestamp."""
    arrays: dict[str, np.ndarray] = {}
    document = {key: _extract_arrays(node, key, arrays) for key, node in state.items()}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=_COMPRESSION_LEVEL) as archive:
        with archive.open(_DOCUMENT_NAME, "w", force_zip64=True) as member:
            member.write(json.dumps(document, allow_nan=False).encode())
        for member_name, array in arrays.items():
            with archive.open(member_name, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    write_atomically(path, content.getvalue())


def _insert_arrays(node: Any, archive: zipfile.ZipFile) -> Any:
    """Return `node` with its arrays and its floats that are not finite. This inverts `_extract_arrays`."""
    if isinstance(node, list):
        return [_insert_arrays(item, archive) for item in node]
    if not isinstance(node, dict):
        return node
    if _ARRAY_KEY in node:
        # `read` verifies the member's checksum before NumPy parses it.
        return np.load(io.BytesIO(archive.read(node[_ARRAY_KEY])), allow_pickle=False)
    if _FLOAT_KEY in node:
        return float(node[_FLOAT_KEY])
    return {key: _insert_arrays(item, archive) for key, item in node.items()}


def read_archive(content: bytes, source: str) -> State:
    """Return the state in a file's `content`. Raises ValueError, naming `source`, if it cannot be read."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if _DOCUMENT_NAME not in archive.namelist():
                raise ValueError(f"{source} is not a saved ppojax model: it is a ZIP archive without {_DOCUMENT_NAME}")
            document = json.loads(archive.read(_DOCUMENT_NAME))
            check_format(document, source)
            return _insert_arrays(document, archive)
    except (zipfile.BadZipFile, zlib.error, json.JSONDecodeError, EOFError, KeyError, NotImplementedError) as error:
        raise ValueError(f"{source} is truncated or damaged: {error}") from error

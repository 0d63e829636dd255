"""The disk cache of executables.

An entry is one file: a SHA-256 checksum, followed by a pickle. Its name is a digest of the caller's key and of
everything else that can change an executable. An entry that cannot be trusted or read is a cache miss, and a failure to
write is ignored.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import re
import stat
import sys
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import platformdirs

from ppojax.runtime.devices import get_default_device
from ppojax.runtime.files import PARTIAL_SUFFIX, write_atomically

MAX_BYTES = 1_000_000_000

_DIRECTORY_NAME = "programs"
_ENTRY_SUFFIX = ".program"
_CHECKSUM_BYTES = 32
_DISABLING_VALUES = ("off", "0", "false")  # These values of PPOJAX_CACHE turn the cache off.
_PRIVATE_DIRECTORY_MODE = 0o700
_PRIVATE_FILE_MODE = 0o600

# The JAX settings that may affect an executable.
_JAX_SETTING_NAMES = sorted(name for name in jax.config.values if not re.search("cache|log_|default_device", name))


def _compute_source_digest() -> str:
    """Return a digest of the package's source files, as they are on disk now."""
    source_paths = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_paths)).hexdigest()


SOURCE_DIGEST = _compute_source_digest()  # This is the source at the time of the import.


@functools.cache
def _describe_processor() -> str:
    """Return a text that identifies the CPU. Machines with different instruction sets may share a home directory."""
    if sys.platform != "linux":
        return platform.node()
    cpu_info = Path("/proc/cpuinfo").read_text()
    lines = re.findall(r"(?m)^(?:flags|Features|model name|CPU part).*", cpu_info)
    return str(sorted(set(lines)))


def _describe_environment() -> dict[str, object]:
    """Return everything besides the caller's key that an executable depends on."""
    jax_settings = jax.config.values
    device = get_default_device()
    return {
        "source": SOURCE_DIGEST,
        "versions": (sys.version, jax.__version__, jaxlib.__version__, np.__version__),
        "xla_flags": os.environ.get("XLA_FLAGS"),
        "jax_settings": [jax_settings[name] for name in _JAX_SETTING_NAMES],
        "processor": _describe_processor(),
        "device": (device.platform, device.device_kind, device.client.platform_version),
    }


def _is_private(file_status: os.stat_result) -> bool:
    """Return whether only this user can write to a file or directory. Loading an entry executes its code."""
    if os.name != "posix":
        return True
    is_writable_by_others = file_status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return file_status.st_uid == os.getuid() and not is_writable_by_others


def _get_directory() -> Path | None:
    """Return the cache directory; None if the cache is off, or needs a home directory and this user has none."""
    try:
        setting = os.environ.get("PPOJAX_CACHE") or platformdirs.user_cache_dir("ppojax")
        if setting.lower() in _DISABLING_VALUES:
            return None
        return Path(setting).expanduser() / _DIRECTORY_NAME
    except RuntimeError:
        return None


def is_enabled() -> bool:
    """Return whether there is a cache directory. It may still be unusable."""
    return _get_directory() is not None


def prepare_directory() -> bool:
    """Create the cache directory if it is missing, and return whether entries can be written to it."""
    directory = _get_directory()
    if directory is None:
        return False
    try:
        directory.mkdir(_PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        if not _is_private(directory.stat()) or not os.access(directory, os.W_OK):
            return False
        # Modules load lazily, so if the source was edited after the import, this process may run either version.
        return _compute_source_digest() == SOURCE_DIGEST
    except OSError:
        return False


def _get_entry_path(key: str) -> Path | None:
    """Return the path of the entry for `key` in the current environment, or None if there is no cache directory."""
    directory = _get_directory()
    if directory is None:
        return None
    digest = hashlib.sha256(repr((key, _describe_environment())).encode()).hexdigest()
    return directory / f"{digest}{_ENTRY_SUFFIX}"


def _compute_checksum(path: Path, content: bytes) -> bytes:
    """Return a checksum that also covers the file name, so that a renamed entry is rejected."""
    return hashlib.sha256(path.name.encode() + content).digest()


def read_entry(key: str) -> Any:
    """Return the value that `write_entry` stored for `key`, or None on a miss."""
    try:
        path = _get_entry_path(key)
        if path is None:
            return None
        with path.open("rb") as file:
            is_private = _is_private(os.fstat(file.fileno())) and _is_private(path.parent.stat())
            checksum = file.read(_CHECKSUM_BYTES)
            content = file.read()
        if not is_private or checksum != _compute_checksum(path, content):
            return None
        with contextlib.suppress(OSError):
            path.touch()  # Eviction goes by modification time.
        return pickle.loads(content)
    except OSError:
        return None


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries, until the rest take at most `MAX_BYTES`."""
    status_by_path = {
        path: path.stat() for path in directory.iterdir() if path.suffix in (_ENTRY_SUFFIX, PARTIAL_SUFFIX)
    }
    total_bytes = 0
    for path in sorted(status_by_path, key=lambda path: status_by_path[path].st_mtime, reverse=True):
        total_bytes += status_by_path[path].st_size
        if total_bytes > MAX_BYTES:
            path.unlink(missing_ok=True)


def write_entry(key: str, value: object) -> None:
    """Store the picklable `value` for `key`, if the cache directory is private and writable."""
    with contextlib.suppress(OSError):
        path = _get_entry_path(key)
        if path is None or not prepare_directory():
            return
        content = pickle.dumps(value)
        write_atomically(path, _compute_checksum(path, content) + content, mode=_PRIVATE_FILE_MODE)
        _evict_entries(path.parent)

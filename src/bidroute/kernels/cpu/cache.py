"""Keeps Numba's machine code on disk, and finds it again wherever it lies.

By itself, Numba passes over a folder that it cannot write to, as in a container's image, and
raises on a file that a crash or a full disk has cut short.
"""

import functools
import hashlib
import inspect
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import caching

from bidroute.kernels.cpu import host

_DAMAGED = EOFError, pickle.UnpicklingError
# Numba's own, in its order of preference.
_LOCATORS = (
    caching.UserProvidedCacheLocator,
    caching.InTreeCacheLocator,
    caching.UserWideCacheLocator,
)
_ONE_AT_A_TIME = threading.Lock()


def cached[R](build: Callable[..., R], function: Any, name: str) -> R:
    """Return `build(cache=...)`, which has Numba compile `function`. Its files get this `name`."""
    # Numba names its files after the function, and watches only the file that defines that.
    # A worker wraps its step, which may be from another folder.
    wrapped = filter(inspect.isfunction, inspect.getclosurevars(function).nonlocals.values())
    function.__qualname__ = f"{name}_{_fingerprint(*map(inspect.getfile, wrapped))}"
    with _ONE_AT_A_TIME:
        for folder in _folders(function):
            if files := list(folder.glob(f"*.{function.__qualname__}-*.nb[ic]")):
                with suppress(*_DAMAGED, OSError), _reading(function, folder):
                    return build(cache=True)
                with suppress(OSError):
                    for file in files:
                        file.unlink()
        try:
            return build(cache=True)
        except (*_DAMAGED, OSError):  # The disk is full, or the damaged file isn't ours to delete.
            pass
        except RuntimeError as error:
            if "no locator available" not in str(error):  # No folder is writable.
                raise
        return build(cache=False)


class Reader(caching.InTreeCacheLocator):
    """Shows Numba the folder that `_reading` has chosen for a function, writable or not."""

    folder: Path

    @classmethod
    def from_function(cls, function: Any, file: str) -> Reader | None:
        if not hasattr(function, "bidroute_folder"):  # Another thread is compiling its own.
            return None
        reader = cls(function, file)
        reader.folder = function.bidroute_folder
        return reader

    def get_cache_path(self) -> str:
        return str(self.folder)


@contextmanager
def _reading(function: Any, folder: Path) -> Iterator[None]:
    """Put `Reader` first among Numba's locators. Only a setting of the process can name one."""
    before = numba.config.CACHE_LOCATOR_CLASSES
    others = before or ",".join(each.__name__ for each in (*_LOCATORS, caching.IPythonCacheLocator))
    try:
        function.bidroute_folder = folder
        numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.Reader,{others}"
        yield
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = before
        del function.bidroute_folder


def _folders(function: Any) -> list[Path]:
    kinds = _LOCATORS if numba.config.CACHE_DIR else _LOCATORS[1:]
    return [Path(kind(function, inspect.getfile(function)).get_cache_path()) for kind in kinds]


@functools.cache
def _fingerprint(*files: str) -> str:
    """Of everything that the machine code depends on, so that a file of this name will do."""
    paths = *sorted(Path(__file__).parent.glob("*.py")), *map(Path, files)
    sources = [path.read_bytes() for path in paths]
    processor = numba.config.CPU_NAME or binding.get_host_cpu_name(), sorted(host.FEATURES)
    settings = (
        host.LANES,
        host.REGISTERS,
        host.PAIRS,
        host.VNNI,
        host.BYTE_PRODUCTS,
        bool(numba.config.BOUNDSCHECK),
    )
    facts = sources, numba.__version__, processor, settings
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]

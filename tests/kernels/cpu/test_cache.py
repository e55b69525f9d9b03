"""Machine code on disk, in folders that are damaged, read-only or full."""

import errno
import importlib
import tempfile
from types import SimpleNamespace

import pytest

numba = pytest.importorskip("numba")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """`load()` gets a small function as a new process would, and says whether it was compiled."""
    from bidroute.kernels.cpu.cache import cached

    (tmp_path / "tripling.py").write_text("def triple(x):\n    return 3 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "given"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))

    def load():
        function = importlib.reload(importlib.import_module("tripling")).triple
        built = cached(lambda cache: numba.cfunc("i8(i8)", cache=cache)(function), function, "t")
        assert built.ctypes(2) == 6
        assert not numba.config.CACHE_LOCATOR_CLASSES
        return "loaded" if built.cache_hits else "compiled"

    def refuse_writing(within=""):
        make = tempfile.TemporaryFile

        def refuse(dir):
            if within in dir:
                raise PermissionError
            return make(dir=dir)

        monkeypatch.setattr(tempfile, "TemporaryFile", refuse)

    return SimpleNamespace(load=load, refuse_writing=refuse_writing, files=tmp_path.rglob)


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: bytes(9)])
def test_a_damaged_file_is_replaced(disk, files, damage):
    assert [disk.load(), disk.load()] == ["compiled", "loaded"]
    (file,) = disk.files(files)
    file.write_bytes(damage(file.read_bytes()))
    assert [disk.load(), disk.load()] == ["compiled", "loaded"]


@pytest.mark.parametrize("within", ["given", ""], ids=["that one", "all"])
def test_a_read_only_folder_is_read(disk, within):
    assert disk.load() == "compiled"
    disk.refuse_writing(within)
    assert disk.load() == "loaded"
    assert len([*disk.files("*.nbc")]) == 1


def test_damage_in_a_read_only_folder_sends_the_code_to_the_next(disk, monkeypatch):
    def refuse(_):
        raise PermissionError

    disk.load()
    next(disk.files("*.nbi")).write_bytes(b"")
    disk.refuse_writing("given")
    monkeypatch.setattr("pathlib.Path.unlink", refuse)
    assert [disk.load(), disk.load()] == ["compiled", "loaded"]


def test_it_works_with_nowhere_to_keep_the_machine_code(disk):
    disk.refuse_writing()
    assert [disk.load(), disk.load()] == ["compiled"] * 2
    assert not [*disk.files("*.nb?")]


def test_it_works_on_a_full_disk(disk, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr("os.replace", full)
    assert disk.load() == "compiled"


def test_an_error_in_compiling_is_not_taken_for_one_of_the_cache(disk):
    from bidroute.kernels.cpu.cache import cached

    def build(cache):
        assert cache
        raise RuntimeError("ours")

    with pytest.raises(RuntimeError, match="ours"):
        cached(build, build, "b")

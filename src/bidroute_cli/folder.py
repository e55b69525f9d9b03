"""Writes a folder whole, or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

REPORT = "report.json"


@contextmanager
def staged(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder. If the block fills it and ends well, it becomes `target`."""
    target = target.resolve()
    _check_free(target, overwrite)
    # Beside the target, so that a move is a rename, and a lack of rights shows before the work.
    above = next(folder for folder in target.parents if folder.exists())
    with TemporaryDirectory(prefix=".bidroute-", dir=above) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        if not any(new.iterdir()):
            return
        _check_free(target, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def _check_free(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not all((target / name).exists() for name in (REPORT, "bidroute.json")):
        raise FileExistsError(f"{target} exists, and speed-up didn't write it. Name a new folder.")
    if not overwrite:
        raise FileExistsError(f"{target} exists. Name a new folder, or pass --overwrite.")

import importlib

import pytest

pytest.importorskip("numba")

STEP = """
from bidroute.kernels.cpu.launch import Share, Step

@Step
def idle(share: Share) -> None:
    {}
"""


def test_a_step_outside_the_kernels_folder_is_compiled_again_when_its_file_changes(
    tmp_path, monkeypatch
):
    from bidroute.kernels.cpu import cache, launch

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(launch, "_linked", [])
    monkeypatch.setattr("numba.cfunc", lambda *_, **__: lambda worker: worker.__qualname__)

    def name_on_disk(body):
        (tmp_path / "idling.py").write_text(STEP.format(body))
        cache._fingerprint.cache_clear()  # as in a new process
        return importlib.reload(importlib.import_module("idling")).idle._worker

    assert name_on_disk("pass") == name_on_disk("pass") != name_on_disk("return")

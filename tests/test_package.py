import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import bidroute

SCRIPT = """
import os
import sys
import torch

before = set(sys.modules)
import bidroute

new = {name.split(".")[0] for name in set(sys.modules) - before}
print(sorted(new - sys.stdlib_module_names - {"torch"}), "torch._dynamo" in sys.modules)

class Absent:
    def find_spec(self, name, *where):
        if name == "onnxruntime":
            print("telemetry off:", os.environ.get("ORT_DISABLE_TELEMETRY"), file=sys.stderr)
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent())
sys.modules.update(transformers=None, lightning=None, matplotlib=None)
for name in "hf", "lightning", "onnx", "plot":
    try:
        getattr(bidroute, name)
    except ModuleNotFoundError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def bare():
    """A process in which no extra is installed, and telemetry has not been switched off."""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_the_core_imports_only_einops_and_a_missing_extra_is_named(bare):
    imported, *errors = bare.stdout.splitlines()
    assert imported == "['bidroute', 'einops'] False"
    assert [error.split()[-1] for error in errors] == [
        "[hf].",
        "[lightning].",
        "[onnx].",
        "[plot].",
    ]


def test_telemetry_is_off_before_onnx_runtime_starts(bare):
    assert re.findall("telemetry off: .*", bare.stderr) == ["telemetry off: 1"]


@pytest.mark.onnx
def test_the_installed_onnx_runtime_documents_that_switch():
    privacy = Path(find_spec("onnxruntime").origin).with_name("Privacy.md")
    assert "ORT_DISABLE_TELEMETRY=1" in privacy.read_text(encoding="utf-8")


def test_no_script_imports_a_library_with_telemetry_before_it_is_muted():
    root = Path(__file__).parents[1]
    first = r"^\s*(?:import|from) (mute_telemetry|onnxruntime|openvino|nncf)\b"
    scripts = [
        *root.glob("benchmarks/*.py"),
        *root.glob("examples/*.py"),
        root / "tests/conftest.py",
    ]
    found = [re.search(first, script.read_text(encoding="utf-8"), re.M) for script in scripts]
    assert {match[1] for match in found if match} == {"mute_telemetry"}


def test_a_logged_deprecation_would_fail_a_test(logged_deprecations):
    import transformers

    transformers.logging.get_logger("transformers.any").warning("`old` is deprecated")
    assert logged_deprecations.pop() == "`old` is deprecated"


def test_submodules_need_no_import_of_their_own():
    assert bidroute.supermask.__name__ == "bidroute.supermask"
    with pytest.raises(AttributeError, match="supermasks"):
        _ = bidroute.supermasks

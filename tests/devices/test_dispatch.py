"""Everything that we ask of an accelerator is in torch's dispatch tables for CUDA and for MPS."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torchgen
import yaml

pytestmark = pytest.mark.exhaustive
HERE = Path(__file__).parent
FOR_ANY_DEVICE = {
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
}
CUDA_ONLY = "training on grouped_mm"


@cache
def table():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def has_kernel(operator, backend):
    entry = table()[operator]
    keys = {key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")}
    if "ufunc_inner_loop" in entry:
        keys.add("CUDA")
    if backend in keys or keys & FOR_ANY_DEVICE:
        return True
    if "structured_delegate" in entry:
        return has_kernel(entry["structured_delegate"], backend)
    return not keys


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """For each workload, what it asked of the device."""
    out = tmp_path_factory.mktemp("device") / "seen.json"
    paths = os.pathsep.join([str(HERE.parent), *sys.path])
    command = [sys.executable, HERE / "workloads.py", out]
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(out.read_text())


def found(seen, kind):
    return {name: each[kind] for name, each in seen.items() if kind in each and name != "mistakes"}


def test_the_tables_tell_which_backends_have_a_kernel():
    assert all(has_kernel(name, "MPS") for name in ("add.Tensor", "mm", "view", "clone"))
    assert has_kernel("add.Tensor", "CUDA")
    assert has_kernel("cudnn_convolution", "CUDA")
    assert not has_kernel("cudnn_convolution", "MPS")


def test_the_device_notices_mistakes(seen):
    assert "_to_copy" in seen["mistakes"]["float64"]
    assert "add.Tensor" in seen["mistakes"]["mixed"]


def test_every_workload_runs_on_a_device(seen):
    errors = found(seen, "error")
    assert not errors, "\n".join(errors.values())
    assert "_grouped_mm" in seen[CUDA_ONLY]["operators"]
    assert "_embedding_bag_forward_only" in seen["training"]["operators"]  # the plain kernel's


@pytest.mark.parametrize("backend", ["CUDA", "MPS"])
def test_every_operator_has_a_kernel(seen, backend):
    missing = {
        operator: caller
        for name, operators in found(seen, "operators").items()
        for operator, caller in operators.items()
        if not has_kernel(operator, backend) and (name, backend) != (CUDA_ONLY, "MPS")
    }
    assert missing == {}


def test_no_float64_lands_on_the_device(seen):
    assert found(seen, "float64") == {}  # MPS has none.


def test_no_operator_mixes_the_hosts_tensors_with_the_devices(seen):
    assert found(seen, "mixed") == {}

"""Leaves out what needs the extra `onnx`, on a Python for which onnxruntime has no build."""

import sys
from importlib.util import find_spec

import pytest

MISSING = sys.version_info >= (3, 15) and not find_spec("onnxruntime")


def pytest_ignore_collect(collection_path):
    return (MISSING and collection_path.name in ("onnx", "test_onnx.py")) or None


def pytest_runtest_setup(item):
    if MISSING and item.get_closest_marker("onnx"):
        pytest.skip("needs the extra onnx")

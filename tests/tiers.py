"""Keeps `pytest` quick. What has the mark `exhaustive` runs only with `-m exhaustive`."""

import pytest


def further(*cases):
    """Mark these cases of a slow test. A tuple holds the values of several arguments."""
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.exhaustive)
        for case in cases
    ]

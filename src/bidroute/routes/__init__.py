"""Routes: ways to spend less on a trained model. docs/architecture.md shows how to add one.

Each folder holds all of one route. The files beside them serve any route.
"""

from bidroute.routes.registry import register
from bidroute.routes.route import AddedLayer, NothingToConvert, Route
from bidroute.routes.task import Task

__all__ = ["AddedLayer", "NothingToConvert", "Route", "Task", "register"]

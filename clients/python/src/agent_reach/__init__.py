"""Ask another agent to plan, execute, validate or delegate, through an Agent-Reach sidecar."""

from . import errors
from ._chain import Served, serving
from ._client import ReachClient

__version__ = "0.1.0"

__all__ = ["ReachClient", "Served", "__version__", "errors", "serving"]

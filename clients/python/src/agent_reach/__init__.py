"""Ask another agent to plan, execute, validate or delegate, through an Agent-Reach sidecar."""

from . import errors
from ._client import ReachClient

__version__ = "0.1.0"

__all__ = ["ReachClient", "__version__", "errors"]

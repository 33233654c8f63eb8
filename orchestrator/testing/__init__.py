"""For tests, yours too: a provider simulator over real HTTP, and a disposable orchestrator."""

from orchestrator.testing.replies import Gate, ReceivedCall, Reply
from orchestrator.testing.sandbox import Databases, Sandbox
from orchestrator.testing.simulator import SimulatedProvider, Simulator

__all__ = [
    "Databases",
    "Gate",
    "ReceivedCall",
    "Reply",
    "Sandbox",
    "SimulatedProvider",
    "Simulator",
]

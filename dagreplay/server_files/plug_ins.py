"""The types that a user's own router or latency model works with."""

from graphcore.graph import Request
from sim.batching.routers import ReplicaView
from sim.latency import Latency

__all__ = ["Latency", "ReplicaView", "Request"]

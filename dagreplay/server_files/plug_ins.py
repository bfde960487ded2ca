"""The types that a user's own router, queue order or latency model works with."""

from graphcore.graph import Request
from sim.batching.arrival import Arrival
from sim.batching.routers import ReplicaView
from sim.latency import Latency

__all__ = ["Arrival", "Latency", "ReplicaView", "Request"]

"""One recorded model call, as the lowering sees it. Times are seconds, as in the file."""

import attrs

from dagreplay.traces.reading import Pause
from graphcore.graph import Edge, Relation, Trigger
from graphcore.tree_builder import Position
from graphcore.units import NS_PER_S

EPSILON_S = 1e-6


@attrs.define(eq=False)
class Call:
    name: str
    id: str
    outer_index: int
    inner_index: int
    model: str
    input_length: int
    output_length: int
    start_s: float
    duration_s: float | None
    ids: Position
    """Where its whole list of hash ids lies in the tree."""
    pause: Pause | None = None
    stream: str = ""
    edges: list[Edge] = attrs.Factory(list)

    @property
    def end_s(self) -> float:
        return self.start_s + (self.duration_s or 0)

    @property
    def id_count(self) -> int:
        return self.ids[1]

    @property
    def order(self) -> tuple[float, int, int]:
        return self.start_s, self.outer_index, self.inner_index

    def ended_by(self, later: "Call") -> bool:
        return self.end_s <= later.start_s + EPSILON_S

    def wait_for(self, parent: "Call", relation: Relation, trigger: Trigger = "completion") -> None:
        anchor_s = parent.end_s if trigger == "completion" else parent.start_s
        delay_ns = 0 if relation == "replay_barrier" else max(0, round((self.start_s - anchor_s) * NS_PER_S))
        self.edges.append(Edge(parent.id, trigger, delay_ns, relation))

    def spawn_from(self, parent: "Call") -> None:
        self.wait_for(parent, "spawn", "dispatch" if self.start_s < parent.end_s else "completion")

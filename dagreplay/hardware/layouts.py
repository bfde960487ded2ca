"""How one copy of a model is spread over GPUs."""

import attrs

from graphcore.errors import InputError
from graphcore.wording import option


@attrs.frozen(order=True)
class Layout:
    """`tp` GPUs make a replica. `dp` replicas share one copy of the experts, which is dealt into `ep` parts."""

    tp: int
    ep: int = 1
    dp: int = 1

    @property
    def gpus(self) -> int:
        return self.tp * self.dp

    def __str__(self) -> str:
        return f"tp {self.tp}" + f", ep {self.ep}" * (self.ep > 1) + f", dp {self.dp}" * (self.dp > 1)

    def as_options(self) -> str:
        implied_dp = max(1, self.ep // self.tp)
        given = {"tp": True, "ep": self.ep > 1, "dp": self.dp != implied_dp}
        return " ".join(option(name, getattr(self, name)) for name, needed in given.items() if needed)


def layout_of(tp: int | None, ep: int | None, dp: int | None) -> Layout | None:
    """Experts that are dealt more widely than one replica imply data-parallel attention."""
    if not (tp or ep or dp):
        return None
    ep = ep or 1
    tp = tp or max(1, ep // (dp or 1))
    layout = Layout(tp, ep, dp or max(1, ep // tp))
    if layout.gpus % ep:
        raise InputError(
            f"{option('ep', ep)} must divide the number of GPUs that share the experts, "
            f"which is {option('tp')} times {option('dp')}: {layout.gpus}."
        )
    return layout

"""Who computes in a step."""

from sim.batching.scheduler import Scheduler
from sim.config import SchedulerName


class DecodeFirst(Scheduler):
    """vLLM: every decoder takes its step, and prefills share what is left of the step's budget."""

    def _choose(self, now_ns: int) -> None:
        if self.decoders.count:
            self._decode(now_ns)
        if self.partial or self.waiting or self.restoring:
            budget = self._max_batched_tokens - self.work.tokens  # Drafts can overspend it.
            self._prefill(budget if budget > 0 else 0, now_ns)


class PrefillFirst(Scheduler):
    """SGLang: a step is all prefill if any can be done, and the decoders sit it out."""

    def _choose(self, now_ns: int) -> None:
        if self.partial or self.waiting or self.restoring:
            self._prefill(self._max_batched_tokens, now_ns)
        if self.decoders.count and not self.work.tokens:
            self._decode(now_ns)


POLICIES: dict[SchedulerName, type[Scheduler]] = {"decode-first": DecodeFirst, "prefill-first": PrefillFirst}

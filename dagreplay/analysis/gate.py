"""`--fail-if`: limits on how much worse a run may be than its baseline."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, Literal

import attrs

from dagreplay.analysis.headlines import Change, Headline, headlines, ok_share, signed
from dagreplay.runs.run import Run
from dagreplay.support.display import Table, format_share
from graphcore.errors import InputError
from graphcore.wording import counted, option

Result = Literal["held", "unclear", "broken"]
_RULE = re.compile(r"\s*([\w.]+)\s*(>\s*\+?|<\s*-)\s*(\d+\.?\d*|\.\d+)\s*%\s*")
_EXAMPLE = "'ttft_ms.p90>10%'"
_ROUNDING = 1e-9


@attrs.frozen
class Rule:
    text: str
    metric: str
    limit: float
    """The share by which the metric may get worse."""


@attrs.frozen
class Check:
    rule: Rule
    change: Change
    result: Result
    reason: str


@attrs.frozen
class Gate:
    checks: list[Check]
    fault: str | None
    """Why B fails, whatever its figures."""

    @property
    def passed(self) -> bool:
        return not self.fault and all(check.result != "broken" for check in self.checks)

    @property
    def verdict(self) -> str:
        broken, unclear = (sum(check.result == result for check in self.checks) for result in ("broken", "unclear"))
        if not self.passed:
            causes = [self.fault, broken and f"{broken} of {counted(len(self.checks), 'limit')} broken"]
            return "REGRESSION: " + "; ".join(str(cause) for cause in causes if cause)
        if unclear:
            return f"UNCLEAR: {counted(unclear, 'change')} over the limit, but within the noise. Longer runs would tell"
        return "PASSED: no limit was broken"

    def to_dict(self) -> dict[str, Any]:
        checks = [
            {"rule": c.rule.text, "metric": c.rule.metric, "limit": c.rule.limit, "result": c.result, "why": c.reason}
            for c in self.checks
        ]
        return {"passed": self.passed, "verdict": self.verdict, "checks": checks}

    def tables(self) -> list[Table]:
        return [Table(rows=[(c.rule.text, c.result, c.reason) for c in self.checks]), Table(title=self.verdict)]


def parse_rules(texts: str | Iterable[str], baseline: Run) -> list[Rule]:
    known = {key: headline for key, headline in headlines(baseline).items() if headline.better}
    return [_parsed(text, known, baseline) for text in ([texts] if isinstance(texts, str) else texts)]


def _parsed(text: str, known: Mapping[str, Headline], baseline: Run) -> Rule:
    where = f"{option('fail_if')} {text!r}"
    if not (found := _RULE.fullmatch(text)):
        raise InputError(
            f"{where} is not a rule. Write a metric, > and the percentage by which it may get worse, in quotes so that "
            f"the shell leaves the > alone: {_EXAMPLE}."
        )
    metric, sign, percent = found.groups()
    if metric not in known:
        close = get_close_matches(f"{metric}.p90" if metric.endswith("_ms") else metric, known, 1, 0.4)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise InputError(f"{where}: there is no limit on {metric}. {hint}compare --json lists the metrics.")
    if sign.startswith("<") and known[metric].better == "lower":
        raise InputError(f"{where}: a fall in {metric} is no regression. Write '{metric}>{percent}%'.")
    if known[metric].value is None:
        raise InputError(f"{where}: {baseline.folder} has no {known[metric].label}. Choose another metric.")
    return Rule(text.strip(), metric, float(percent) / 100)


def judged(rules: list[Rule], changes: Mapping[str, Change], first: Run, second: Run) -> Gate:
    checks = [Check(rule, changes[rule.metric], *_checked(rule, changes[rule.metric])) for rule in rules]
    return Gate(checks, _fault(first, second, allows_failures=any(rule.metric == "ok_share" for rule in rules)))


def _fault(first: Run, second: Run, *, allows_failures: bool) -> str | None:
    """A server that fails its slow requests, or cuts its replies short, would look faster."""
    manifest = second.manifest
    if not manifest.complete or (manifest.cut_off and not manifest.cut_off.planned):
        return "B did not run to its end"
    if (ok_share(second) or 0) < (ok_share(first) or 0) and not allows_failures:
        return "more of B's requests failed than of A's (to allow some, add a limit on ok_share)"
    if second.counts["length_mismatches"] and not (manifest.loose_lengths or first.counts["length_mismatches"]):
        return "the token counts in B differ from the trace's"
    return None


def _checked(rule: Rule, change: Change) -> tuple[Result, str]:
    a, b, share = change.a, change.b, change.as_measured
    if b.value is None:
        return "broken", f"B has no {b.label}"
    moved = f"{a.label} went from {a} to {b}"
    if share is None:  # From 0, so any rise is by more than the limit.
        return "broken" if b.value and a.better == "lower" else "held", moved
    worse_by = share if a.better == "lower" else -share
    moved += (
        f": {signed(share)}, with noise of {format_share(change.noise) if change.noise is not None else 'any size'}"
    )
    if a.is_lower_bound or b.is_lower_bound:
        moved += ", counting unfinished requests as their wait"
    if worse_by <= rule.limit + _ROUNDING:
        return "held", moved
    is_certain = rule.metric == "ok_share" or (change.noise is not None and worse_by > change.noise)
    return "broken" if is_certain else "unclear", moved

"""The page of a sweep."""

from collections.abc import Iterator

import attrs

from dagreplay.capacity.sweep_result import Sweep
from dagreplay.reporting import markup
from dagreplay.reporting.markup import section
from dagreplay.reporting.sweep_figures import sweep_panels


def sweep_page(sweep: Sweep) -> bytes:
    return markup.page(f"Sweep in {sweep.folder}", _parts(sweep))


def _parts(sweep: Sweep) -> Iterator[str]:
    if answers := sweep.answers:
        is_good = any(a.value for a in answers) and all(a.settled for a in answers)
        yield markup.verdict("\n".join(answer.text for answer in answers), "good" if is_good else "mixed")
    yield markup.paragraph(f"Base server: {sweep.manifest.server['description']}.")
    yield section("Metrics, while all lanes were busy", markup.panels(sweep_panels(sweep)))
    yield section("Points", attrs.evolve(sweep.points_table(), title=""))

"""One play as a chart: a row for each session, its edges, and its critical path."""

import plotly.graph_objects as go

from dagreplay.analysis.critical_path import critical_steps
from dagreplay.reporting.charts import BLUE, GREY, ORANGE, RED, figure, label, strokes, time_unit
from dagreplay.runs.run import Run
from dagreplay.support.display import format_duration, format_ms
from graphcore.errors import InputError
from graphcore.record import LEAD_GATES

_REQUESTS_DRAWN = 1000
_SESSIONS_LABELLED = 40
_EDGES_DRAWN = 3000


def timeline_figure(run: Run, play_id: str) -> go.Figure:
    records = run.records.filter(play_id=play_id)
    if records.is_empty():
        raise InputError(f"{run.folder} has no play {play_id!r}. See the run's plays.")
    sent = records.drop_nulls(["start_s", "end_s"]).sort("start_s")
    drawn = sent.head(_REQUESTS_DRAWN).to_dicts()
    zero_s = drawn[0]["start_s"] if drawn else 0
    unit, unit_s = time_unit(max((row["end_s"] for row in drawn), default=0) - zero_s)
    sessions = {session: number for number, session in enumerate(dict.fromkeys(row["session_id"] for row in drawn))}
    for row in drawn:
        row["y"] = sessions[row["session_id"]]
        row["dispatch"], row["completion"] = (row["start_s"] - zero_s) / unit_s, (row["end_s"] - zero_s) / unit_s
        row["first"] = row["dispatch"] + (row["ttft_ms"] or 0) / 1000 / unit_s
    by_id = {row["request_id"]: row for row in drawn}
    chart = figure(130 + 34 * min(len(sessions), _SESSIONS_LABELLED // 2))

    def draw(name: str, ends: list[tuple[float, float, float, float]], **line: object) -> None:
        if ends:
            x0, y0, x1, y1 = zip(*ends, strict=True)
            chart.add_scatter(
                x=strokes(x0, x1), y=strokes(y0, y1), name=name, mode="lines", line=line, hoverinfo="skip"
            )

    def link(parent: str, trigger: str, child: str) -> tuple[float, float, float, float]:
        return by_id[parent][trigger], by_id[parent]["y"], by_id[child]["dispatch"], by_id[child]["y"]

    def bars(rows: list[dict[str, float]], start: str, end: str) -> list[tuple[float, float, float, float]]:
        return [(row[start], row["y"], row[end], row["y"]) for row in rows]

    edges = [(e, r.id) for r in run.play(play_id).requests if r.id in by_id for e in r.edges if e.parent in by_id]
    ordinary = [link(e.parent, e.trigger, child) for e, child in edges if e.relation != "replay_barrier"]
    draw("edge", ordinary[:_EDGES_DRAWN], color=GREY, width=1)
    steps = [step for step in critical_steps(records).to_dicts() if step["request_id"] in by_id]
    waits = [step for step in steps if step["gate"] not in LEAD_GATES and step["gated_by"] in by_id]
    served = bars([by_id[step["request_id"]] for step in steps if step["served"]], "dispatch", "completion")
    draw("on the critical path", served, color=RED, width=20)
    for name, dash, floor in (("critical edge", "solid", False), ("critical floor wait", "dot", True)):
        chosen = [step for step in waits if (step["gate"] == "floor") == floor]
        draw(
            name,
            [link(s["gated_by"], "dispatch" if floor else s["gate"], s["request_id"]) for s in chosen],
            color=RED,
            width=2,
            dash=dash,
        )
    good = [row for row in drawn if row["status"] == "ok"]
    draw("to first token", bars(good, "dispatch", "first"), color=ORANGE, width=14)
    draw("streaming", bars(good, "first", "completion"), color=BLUE, width=14)
    draw(
        "not ok",
        bars([row for row in drawn if row["status"] != "ok"], "dispatch", "completion"),
        color="black",
        width=14,
    )
    # A real play is mostly idle, so each request also gets a tick that shows at any zoom.
    chart.add_scatter(
        x=[row["dispatch"] for row in drawn],
        y=[row["y"] for row in drawn],
        mode="markers",
        marker={"symbol": "line-ns", "size": 10, "line": {"width": 1, "color": BLUE}},
        showlegend=False,
        hoverinfo="text",
        hovertext=[
            f"{label(row['request_id'])} ({row['status']})"
            f"<br>gate: {row['gate']} of {label(row['gated_by'] or 'its play')}"
            f"<br>{row['input_length']} tokens in, {row['output_length']} out"
            f"<br>TTFT {format_ms(row['ttft_ms'])}, {format_duration(row['end_s'] - row['start_s'])} in all"
            for row in drawn
        ],
    )
    partial = f" (the first {_REQUESTS_DRAWN:,} of {len(sent):,} requests)" if len(sent) > len(drawn) else ""
    names = [label(session.removeprefix(f"{play_id}:")) for session in sessions][
        :: len(sessions) // _SESSIONS_LABELLED + 1
    ]
    return chart.update_layout(
        xaxis_title=f"{unit} since the play began{partial}",
        yaxis={
            "range": [len(sessions) - 0.4, -0.6],
            "ticktext": names,
            "tickvals": list(sessions.values())[:: len(sessions) // _SESSIONS_LABELLED + 1],
        },
    )

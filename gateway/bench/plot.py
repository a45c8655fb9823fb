from collections.abc import Sequence

from plotly.subplots import make_subplots

from saltgate.gateway.bench.load import RequestResult
from saltgate.gateway.bench.report import Targets

_MEASURES = {"first_token_ms": "Time to first token", "per_token_ms": "Time per token"}


def plot(outcomes: Sequence[RequestResult], targets: Targets) -> str:
    """A page that needs no network: each request's times, by when it was sent."""
    figure = make_subplots(
        rows=2, shared_xaxes=True, subplot_titles=list(_MEASURES.values()), vertical_spacing=0.12
    )
    groups = {
        ("Within the targets", "#14a098"): [one for one in outcomes if targets.are_met_by(one)],
        ("Too slow", "#e79b24"): [one for one in outcomes if not (one.error or targets.are_met_by(one))],
        ("Failed", "#e0626e"): [one for one in outcomes if one.error],
    }
    for row, measure in enumerate(_MEASURES, 1):
        for (name, colour), own in groups.items():
            points = {"x": [one.sent for one in own], "y": [getattr(one, measure) for one in own]}
            legend = {"name": name, "legendgroup": name, "showlegend": row == 1}
            figure.add_scatter(**points, **legend, mode="markers", marker_color=colour, row=row, col=1)
        figure.add_hline(getattr(targets, measure), line_dash="dot", annotation_text="target", row=row, col=1)
    figure.update_xaxes(title="Sent after", ticksuffix=" s", row=2)
    figure.update_yaxes(ticksuffix=" ms", rangemode="tozero")
    figure.update_layout(template="plotly_white", title="saltgate bench")
    return str(figure.to_html(config={"displaylogo": False}))

"""Draw every speed-up over a peer, the poor ones too."""

import matplotlib
from matplotlib.figure import Figure

AIM = 2
MET, MISSED = "#2b6cb0", "#c05621"
TICKS = (1, 2, 5, 10, 20, 50)


def draw(groups, path):
    """``groups`` has, under each heading, its rows' labels and ratios."""
    rows = [row for heading, ratios in groups.items() for row in [(heading, None), *ratios]]
    figure = Figure(figsize=(9, 0.8 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.set_yticks(range(len(rows)), [label.replace("`", "") for label, _ in rows], size=9)
    for place, ((_, ratio), label) in enumerate(zip(rows, axes.get_yticklabels(), strict=True)):
        if ratio is None:
            label.set_weight("bold")
        else:
            bar = axes.barh(place, ratio - 1, left=1, color=MET if ratio >= AIM else MISSED)
            axes.bar_label(bar, [f"{ratio:.1f}x"], padding=3, size=8)
    axes.set(xscale="log", ylim=(len(rows), -1))
    axes.set_xlabel(f"Times as fast as the peer. The dotted line is our aim of {AIM}x.")
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.axvline(AIM, color="grey", linestyle=":")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "adapterctl", "svg.fonttype": "none"}):
        figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator")))

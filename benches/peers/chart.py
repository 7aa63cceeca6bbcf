"""Draws each engine's speed, as a share of the fastest in its row."""

from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

from compare import Results
from workloads import WORKLOADS

TITLES = {"tcp": "TCP, loopback", "veth": "TCP, two namespaces, MTU 1500", "local": "Same host"}
STYLES = {
    "mooncake": ("Mooncake", "#c9c9c9"),
    "nixl": ("NIXL", "#7f7f7f"),
    "towline": ("Towline, lists", "#6aaed6"),
    "towline-indexed": ("Towline, tables", "#08519c"),
    "towline-clear": ("Towline, lists, TCP in clear", "#a1d99b"),
    "towline-nixl": ("Towline, under NIXL", "#9e9ac8"),
}


def label(workload: str, seconds: float) -> str:
    if workload == "ping":
        return f"{seconds * 1e6:.0f} µs"
    return f"{WORKLOADS[workload].gigabytes / seconds:.2g} GB/s"


def draw(paths: list[Results], file: str) -> None:
    figure = Figure(figsize=(3.6 * len(paths), 6), layout="constrained")
    for axes, results in zip(figure.subplots(1, len(paths), squeeze=False)[0], paths, strict=True):
        workloads = list(dict.fromkeys(workload for workload, _ in results.cases))
        height = 0.8 / len(results.engines)
        for row, workload in enumerate(workloads):
            cases = [case for case in results.cases if case[0] == workload]
            times = {
                name: geometric_mean(results.samples[name, case].seconds for case in cases)
                for name in results.engines
            }
            for place, (name, seconds) in enumerate(times.items()):
                share, (legend, colour) = min(times.values()) / seconds, STYLES[name]
                bars = axes.barh(
                    row - 0.4 + place * height,
                    share,
                    height,
                    align="edge",
                    color=colour,
                    label=legend,
                )
                axes.bar_label(bars, [label(workload, seconds)], padding=3, fontsize=8)
        axes.set(title=TITLES[results.path], xlim=(0, 1.3), xticks=[])
        axes.set_yticks(range(len(workloads)), workloads)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    handles, legends = figure.axes[0].get_legend_handles_labels()
    count = len(paths[0].engines)
    figure.legend(
        handles[:count], legends[:count], loc="outside lower center", ncols=count, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "towline"}):
        figure.savefig(file, metadata={"Date": None} if file.endswith(".svg") else None)

"""Draws each engine's speed, as a share of the fastest in its row."""

from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

from compare import Results
from workloads import WORKLOADS

TITLES = {
    "tcp": "TCP, loopback",
    "local": "Same host",
    "veth": "TCP, two namespaces, MTU 1500",
    "lossy": "TCP, 1 ms round trip, 0.1% loss",
}
STYLES = {
    "mooncake": ("Mooncake", "#c9c9c9"),
    "mooncake-shm": ("Mooncake, its own shared memory", "#e6c99f"),
    "gloo": ("Gloo", "#404040"),
    "nixl": ("NIXL", "#7f7f7f"),
    "towline": ("Towline, lists", "#6aaed6"),
    "towline-indexed": ("Towline, tables", "#08519c"),
    "towline-alloc": ("Towline, its own shared memory", "#e6550d"),
    "towline-clear": ("Towline, lists, TCP in clear", "#a1d99b"),
    "towline-nixl": ("Towline, under NIXL", "#9e9ac8"),
}


def label(workload: str, seconds: float) -> str:
    if workload == "ping":
        return f"{seconds * 1e6:.0f} µs"
    return f"{WORKLOADS[workload].gigabytes / seconds:.2g} GB/s"


def draw(paths: list[Results], file: str) -> None:
    figure = Figure(figsize=(3.6 * len(paths), 8), layout="constrained")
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
    legends = {
        legend: handle
        for axes in figure.axes
        for handle, legend in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(legends.values(), legends, loc="outside lower center", ncols=5, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "towline"}):
        figure.savefig(file, metadata={"Date": None} if file.endswith(".svg") else None)

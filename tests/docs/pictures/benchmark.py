"""The benchmark's CPU times, as one small bar chart for each workload."""

import io
import math
import re

import matplotlib
from matplotlib.figure import Figure

from .cpu_table import label_id, read_cpu_table

COLUMNS = 3
OURS, THEIRS, QUIET = "#0969da", "#afb8c1", "#57606a"
SETTINGS = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "svg.fonttype": "none",  # text stays text, which keeps the file small and lets a test read it
    "svg.hashsalt": "",  # or ids are random, and each drawing differs from the last
}


def draw_workload(axes, workload, times):
    name, _, description = workload.partition(": ")
    values = [float(time.replace(",", "")) for time in times.values()]
    colours = [OURS if library == "agentloop" else THEIRS for library in times]
    bars = axes.barh(list(times), values, color=colours, height=0.72, clip_on=False)
    labels = axes.bar_label(bars, list(times.values()), padding=3, color=QUIET)
    for library, label, tick in zip(times, labels, axes.get_yticklabels(), strict=True):
        label.set_gid(label_id(workload, library))
        if library == "agentloop":
            label.set(color=OURS, weight="bold")
            tick.set(color=OURS, weight="bold")
    axes.set_title(
        description[0].upper() + description[1:], loc="left", size=9, weight="bold", pad=15
    )
    axes.annotate(
        name, (0, 1), xytext=(0, 3), xycoords=axes, textcoords="offset points", color=QUIET
    )
    axes.set(xlim=(0, 1.25 * max(values)), ylim=(len(values) - 0.4, -0.6), xticks=[])
    axes.tick_params(left=False, labelleft=axes.get_subplotspec().is_first_col())
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(THEIRS)


@matplotlib.rc_context(SETTINGS)
def draw():
    table = read_cpu_table()
    rows, libraries = math.ceil(len(table) / COLUMNS), max(map(len, table.values()))
    figure = Figure((9.2, 0.5 + rows * (0.65 + 0.19 * libraries)), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.1)
    title = "CPU time in ms. Shorter is better; each workload has its own scale."
    figure.suptitle(title, size=11, x=0.015, ha="left")
    for place, (workload, times) in enumerate(table.items(), 1):
        draw_workload(figure.add_subplot(rows, COLUMNS, place), workload, times)
    file = io.BytesIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(file, format="svg", metadata={"Title": title, **blank})
    return re.sub(rb"<!DOCTYPE.*?>\n", b"", file.getvalue(), flags=re.DOTALL)

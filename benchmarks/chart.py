"""Draws docs/performance.svg from the tables beside it: python -m benchmarks.chart

It takes every table that has a shape and a workload in each row. It needs matplotlib, which nothing
else does.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[1] / "docs/performance.md"
OURS = "splitbatch"
COLOURS = {OURS: "#1f6fb2", "TensorRT-LLM": "#4f8a24", "vLLM": "#c8553d", "transformers": "#a87a12"}
_WORKLOAD = "Prompt/output tokens"
_JOB_GAP, _SHAPE_GAP = 0.35, 0.9  # in bars


class Bar(NamedTuple):
    engine: str
    rate: str  # as the page has it
    share: float  # of the limit, in percent


Jobs = dict[tuple[str, str], list[Bar]]  # by shape and workload; our own bar comes first


def _rows(page: str) -> Iterator[dict[str, str]]:
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
        if {"Shape", _WORKLOAD} <= set(header):
            yield from (dict(zip(header, row, strict=False)) for row in rows)


def _number(cell: str) -> float:
    return float(cell.replace(",", "").removesuffix("%"))


def read_jobs(page: str) -> Jobs:
    jobs: Jobs = {}
    for row in sorted(_rows(page), key=lambda row: "Peer" in row):
        job, rate = (row["Shape"], row[_WORKLOAD]), row["Tokens/s"]
        if "Peer" in row:
            ours = jobs[job][0]
            jobs[job].append(
                Bar(row["Peer"], rate, ours.share * _number(rate) / _number(ours.rate))
            )
        else:
            jobs[job] = [Bar(OURS, rate, _number(row["Share of the limit"]))]
    return jobs


def draw(jobs: Jobs, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9}
    height = 1 + 0.24 * sum(map(len, jobs.values()))
    figure, axes = pyplot.subplots(figsize=(9, height), layout="constrained")
    place, ticks, legend = 0.0, {}, {}
    shapes = [shape for shape, _ in jobs]
    for shape, own in groupby(sorted(jobs, key=lambda job: shapes.index(job[0])), lambda x: x[0]):
        beside = axes.get_yaxis_transform()  # x in widths of the axes, and y in bars
        style = {"textcoords": "offset points", "ha": "right", "va": "center", "weight": "bold"}
        axes.annotate(shape, (0, place), (-66, 0), beside, **style)
        for job in own:
            ticks[place] = job[1]
            for engine, rate, share in jobs[job]:
                legend[engine] = axes.barh(place, share, 1, color=COLOURS[engine])
                axes.bar_label(legend[engine], [rate], padding=-32, fontsize=8, color="white")
                place += 1
            place += _JOB_GAP
        place += _SHAPE_GAP
    legend["limit"] = axes.axvline(100, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set(xlim=(0, 115), ylim=(place - 1, -1))
    axes.set_xlabel("% of the limit on one H100; labels are output tokens/s")
    axes.spines[["top", "right"]].set_visible(False)
    title = "The peers ran on other machines or at other times"
    figure.legend(legend.values(), legend, title=title, loc="outside upper center", ncols=5)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(read_jobs(PAGE.read_text()), PAGE.with_suffix(".svg"))

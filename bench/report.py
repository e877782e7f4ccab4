"""Turn bench/results/*.json into the tables and plots of the manual: `python -m bench.report`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from bench import counted

ROOT = Path(__file__).parents[1]
DOCS, MARK = ROOT / "docs", "<!-- `make report` writes everything below this line. -->"
HEADLINES = ["Training", "Continuous top-k", "Decoding", "Peak memory of the loss"]  # all else goes in the appendix


def duration(seconds):
    if seconds is None:
        return "out of memory"
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def speed_up(cell, tuned=()):
    return min(cell["seconds"][name] or float("inf") for name in (*cell["rivals"], *tuned)) / cell["seconds"]["ours"]


def columns_of(cell):
    if "figures" in cell:
        return {name: f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for name, value in cell["figures"].items()}
    columns = {"speed-up": f"{speed_up(cell):.2f}×"}
    if cell.get("tuned"):
        columns["over tuned"] = f"{speed_up(cell, cell['tuned']):.2f}×"
    columns |= {name: duration(time) for name, time in cell["seconds"].items()}
    if "roofline_seconds" in cell:
        columns["of roofline"] = f"{cell['roofline_seconds'] / cell['seconds']['ours']:.0%}"
    if peaks := cell.get("peak_bytes"):
        columns["MiB: ours / plain / compiled"] = " / ".join(
            f"{peaks[name] / 2**20:,.1f}" if name in peaks else "–" for name in ("ours", "plain", "plain compiled")
        )
    return columns


def table(cells):
    rows = {name: columns_of(cell) for name, cell in cells.items()}
    headings = list(dict.fromkeys(heading for row in rows.values() for heading in row))
    lines = [["case", *headings], ["---", *["---:"] * len(headings)]]
    lines += [[name, *(row.get(heading, "") for heading in headings)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results, path):
    cells = results["tables"]["Training"]
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(cells)), layout="constrained")
    axes, names = figure.subplots(), [name.rsplit(", ", 2)[0] for name in cells]
    axes.bar_label(axes.barh(names, list(map(speed_up, cells.values())), color="#3b78b0"), fmt="%.2f×", padding=4)
    axes.axvline(1, color="#444444", linewidth=0.8)
    axes.margins(x=0.1)
    axes.set(xlabel="training speed-up over the best plain PyTorch", title=results["device"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def headlines(stem, results):
    tables, picture = results["tables"], f"images/speed-{stem}.png"
    versions = ", ".join(f"{name} {version}" for name, version in sorted(results["versions"].items()))
    ceilings = ", ".join(f"{rate / 1e9:,.0f} G {name}" for name, rate in results["ceilings"].items())
    yield f"## {results['device']}"
    yield f"Commit `{results['commit']}`, with {versions}.\nCeilings, each a second: {ceilings}."
    if "Training" in tables:
        plot(results, DOCS / picture)
        yield f"![Speed-ups in training]({picture})"
    yield from (f"### {name}\n\n{table(tables[name])}" for name in HEADLINES if name in tables)


def appendix(results):
    yield f"## {results['device']}"
    yield from (f"### {name}\n\n{table(cells)}" for name, cells in results["tables"].items() if name not in HEADLINES)


def write(page, parts):
    written = page.read_text(encoding="utf-8").partition(MARK)[0] + MARK
    page.write_text("\n\n".join([written, *parts]) + "\n", encoding="utf-8")


def main():
    paths = sorted((ROOT / "bench" / "results").glob("*.json"), key=lambda path: path.stem)
    machines = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in paths}
    measured = [part for stem, results in machines.items() for part in headlines(stem, results)]
    write(DOCS / "performance.md", [counted.table(), *measured])
    write(DOCS / "benchmarks.md", [part for results in machines.values() for part in appendix(results)])


if __name__ == "__main__":
    main()

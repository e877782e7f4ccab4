"""Turn bench/results/*.json into the tables and plots of docs/performance.md: `python -m bench.report`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
PAGE, MARK = ROOT / "docs" / "performance.md", "<!-- `make report` writes everything below this line. -->"
ORDER = ["Targets", "Binary", "Continuous top-k", "Decoding", "Straight-through"]
SWEEP = ["Reductions", "Shapes", "Interfaces"]


def duration(seconds):
    if seconds is None:
        return "out of memory"
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def best_rival(cell):
    return min(cell["seconds"][name] or float("inf") for name in cell["rivals"])


def speed_up(cell, entrant="ours"):
    return best_rival(cell) / cell["seconds"][entrant]


def loses(cell, entrant):
    """Slower than the best rival by more than 10% and more than 40 µs."""
    return cell["seconds"][entrant] > max(1.1 * best_rival(cell), best_rival(cell) + 40e-6)


def columns_of(cell):
    if "figures" in cell:
        return {name: f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for name, value in cell["figures"].items()}
    missed = speed_up(cell) < cell["target"] if cell["target"] else loses(cell, "ours")
    columns = {"speed-up": f"{speed_up(cell):.2f}×" + (" **miss**" if missed else "")}
    if cell["target"]:
        columns["target"] = f"{cell['target']:.2g}×"
    for name, seconds in cell["seconds"].items():
        columns[name] = duration(seconds) + (" **miss**" if name == "ours compiled" and loses(cell, name) else "")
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
    cells = results["tables"]["Targets"]
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(cells)), layout="constrained")
    axes, names = figure.subplots(), [name.rsplit(", ", 2)[0] for name in cells]
    axes.barh(names, list(map(speed_up, cells.values())), color="#3b78b0")
    for name, cell in zip(names, cells.values(), strict=True):
        axes.text(max(speed_up(cell), cell["target"]) + 0.1, name, f"{speed_up(cell):.2f}×", va="center")
    axes.margins(x=0.1)
    axes.scatter(
        [cell["target"] for cell in cells.values()], names, marker="|", s=220, color="#e08020", label="target", zorder=3
    )
    axes.set(xlabel="training speed-up over the best plain PyTorch", title=results["device"])
    axes.invert_yaxis()
    axes.legend(loc="upper right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def section(path):
    results = json.loads(path.read_text(encoding="utf-8"))
    tables, picture = results["tables"], f"images/speed-{path.stem}.png"
    versions = ", ".join(f"{name} {version}" for name, version in sorted(results["versions"].items()))
    ceilings = ", ".join(f"{rate / 1e9:,.0f} G {name}" for name, rate in results["ceilings"].items())
    yield f"## {results['device']}"
    yield f"Commit `{results['commit']}`, with {versions}.\nCeilings, each a second: {ceilings}."
    if "Targets" in tables:
        plot(results, PAGE.parent / picture)
        yield f"![Speed-ups and their targets]({picture})"
    for name in dict.fromkeys([*ORDER, *(name for name in tables if name not in SWEEP)]):
        if name in tables:
            yield f"### {name}\n\n{table(tables[name])}"
    for name in filter(tables.__contains__, SWEEP):
        cells = tables[name].values()
        ratios, lost = (
            list(map(speed_up, cells)),
            [sum(loses(cell, who) for cell in cells) for who in ("ours", "ours compiled")],
        )
        summary = f"{len(cells)} cells, from {min(ratios):.2f}× to {max(ratios):.1f}×. "
        summary += f"Misses: {lost[0]} eager, {lost[1]} compiled."
        yield f"### {name}\n\n<details><summary>{summary}</summary>\n\n{table(tables[name])}\n\n</details>"


def main():
    written = PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK
    parts = [part for path in sorted((ROOT / "bench" / "results").glob("*.json")) for part in section(path)]
    PAGE.write_text("\n\n".join([written, *parts]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()

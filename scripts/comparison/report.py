"""The results as Markdown."""

from collections.abc import Iterator

from .results import Results
from .rows import BF16_FLAGS, BF16_MODEL, BUILT, PEERS, QUERN, Job, Row, goodness


def print_table(header: str, lines: list[list[str]], left: int = 2) -> None:
    if not lines:
        return
    titles = header.split("|")
    rule = ["---" if i < left else "---:" for i in range(len(titles))]
    print()
    for cells in (titles, rule, *lines):
        print("| " + " | ".join(cells) + " |")


def contest_line(results: Results, row: Row, peers: list[str]) -> list[str]:
    medians = {p: results.median(row.job, p, row.metric) for p in (row.ours, *row.peers)}
    cells = [row.title, row.job.model]
    for program in (row.ours, *peers):
        value = medians.get(program)
        cells.append("" if value is None else f"{value:.{2 if value < 10 else 1}f}")
    scores = {p: goodness(row.metric, median) for p, median in medians.items() if median}
    ours, best = scores.pop(row.ours, None), max(scores.values(), default=None)
    ratio = row.work * ours / best if ours and best else None
    return [*cells, f"{ratio:.2f}×" if ratio else ""]


def ceiling_lines(
    results: Results, rows: list[Row], metric: str, names: tuple[str, str]
) -> Iterator[list[str]]:
    for row in rows:
        limit, share = (results.median(row.job, QUERN, name) for name in names)
        if row.metric == metric and row.ours == QUERN and share and limit:
            yield [row.job.model, f"{limit / 1e9:.1f}", f"{share:.0%}"]


def pass_lines(results: Results, rows: list[Row]) -> Iterator[list[str]]:
    for row in rows:
        one, four, ratio = (results.median(row.job, QUERN, m) for m in ("one", "four", "ratio"))
        if one and four and ratio:
            yield [row.job.model, f"{one:.1f}", f"{four:.1f}", f"{ratio:.2f}×"]


def memory_lines(results: Results, rows: list[Row], peers: list[str]) -> Iterator[list[str]]:
    for row in rows:
        peaks = [results.median(row.job, program, "peak") for program in (QUERN, *peers)]
        if row.metric == "prompt" and row.ours == QUERN and peaks[0]:
            cells = [f"{peak / 1e6:.0f}" if peak else "" for peak in peaks]
            yield [row.title, row.job.model, *cells]


def notes(results: Results, rows: list[Row]) -> Iterator[str]:
    left_out: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        if row.work != 1:
            yield (
                f"{row.title}: quern skips the last layer's attention, which counts for much in "
                f"so few layers, so its speed-up is multiplied by {row.work:.2g}."
            )
        if row.job.model == BF16_MODEL:
            yield f"{BF16_MODEL}: quern runs with `{BF16_FLAGS}`, which is not its default."
        for peer in row.peers:
            if why := results.refusal(row.job, peer):
                left_out.setdefault((peer, why), {})[row.job.model] = None
    for (peer, why), models in left_out.items():
        yield f"{peer} is left out where {why}: {', '.join(models)}."


def print_costs(results: Results, rows: list[Row]) -> None:
    """Rows of one job are measured together."""
    names: dict[Job, list[str]] = {}
    for row in rows:
        names.setdefault(row.job, []).append(row.name)
    lines = [[", ".join(names[job]), f"{results.spent(job):.0f}"] for job in names]
    total = ["All", f"{sum(map(results.spent, names)):.0f}"]
    print_table("Rows|Seconds spent", [*lines, total], left=1)


def print_report(results: Results, rows: list[Row]) -> None:
    rows = [r for r in rows if results.count(r.job, r.ours, r.metric)]
    peers = [p for p in PEERS if p in BUILT or any(results.count(r.job, p, r.metric) for r in rows)]
    data, programs = results.data, "|".join([QUERN, *peers])
    print(f"{data.get('cpu', 'Unknown CPU')}, {data['threads']} threads.", end=" ")
    print(f"Decoding is timed over {data['gen']} steps. Ratios are over the best peer.")
    for unit, chosen in (
        ("Tokens per second", [r for r in rows if r.peers and r.metric != "seconds"]),
        ("Seconds", [r for r in rows if r.metric == "seconds"]),
    ):
        lines = [contest_line(results, row, peers) for row in chosen]
        print_table(f"{unit}|Model|{programs}|Speed-up", lines)
    for note in notes(results, rows):
        print(f"\n{note}")
    for title, metric, names in (
        ("Prompt 512|Measured int8 GMAC/s", "prompt", ("int8_limit", "int8_share")),
        ("Decoding|Measured GB/s", "decode", ("bandwidth", "share")),
    ):
        lines = list(ceiling_lines(results, rows, metric, names))
        print_table(f"{title}|Share that quern uses", lines, left=1)
    header = "One pass|1 row, ms|4 rows, ms|Ratio"
    print_table(header, list(pass_lines(results, rows)), left=1)
    print_table(f"Peak memory, MB|Model|{programs}", list(memory_lines(results, rows, peers)))

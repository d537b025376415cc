"""The results as text."""

from collections.abc import Iterator, Sequence

from ds_moe_npu.bench.cases import OURS, PEERS
from ds_moe_npu.bench.report import Figures


def render(results: Figures) -> str:
    cases = results["cases"]
    sections = [_header(results["machine"]), *map(_details, cases), _summary(cases), _overlap(results["overlap"])]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for first, *rest in rows]


def _header(machine: Figures) -> Iterator[str]:
    if machine:
        yield f"device {machine['device']}; processor {machine['processor']} ({machine['instructions']})"
        yield ", ".join(f"{package} {version}" for package, version in machine["versions"].items())


def _details(case: Figures) -> Iterator[str]:
    warm, default = case["warm"], case["default"] or {}
    if "not_run" in warm:
        yield f"{case['name']}: not run: {warm['not_run']}"
        return
    sizes = ", ".join(f"{name} {size}" for name, size in case["shape"].items())
    yield f"{case['name']}: {sizes}; {case['dtype']}; {'forward' if case['decode'] else 'forward and backward'}"
    yield (
        f"  {case['ranks']} x {warm['threads']} ranks x threads; median of {warm['repeats']}; "
        f"busiest expert {warm['imbalance']:.1f} times the mean; dense {warm['dense_gflops']:.0f} GFLOP/s per rank"
    )
    rows = [["", "ms", "ms, default allocator", "share of dense", "saved MiB", "difference"]]
    notes = []
    for name, figures in warm["contenders"].items():
        if "not_run" in figures:
            notes.append(f"{name}: not run: {figures['not_run']}")
            continue
        rows.append(
            [
                name,
                f"{figures['ms']:.2f}",
                _cell(default.get("contenders", {}).get(name, {}).get("ms"), ".2f"),
                f"{figures['share_of_dense']:.0%}",
                f"{figures['saved_mib']:.1f}",
                f"{figures['difference']:.1e}" + ("" if figures["agrees"] else " TOO LARGE"),
            ]
        )
    yield from (f"  {line}" for line in [*columns(rows), *notes, *warm["explain"].splitlines()])


def _summary(cases: Sequence[Figures]) -> list[str]:
    rows = [[OURS, "peers run", "fastest", "speed-up", "default allocator", "share of dense", "saved / leanest"]]
    for case in cases:
        warm = case["warm"]
        contenders = warm.get("contenders", {})
        rows.append(
            [
                case["name"],
                f"{sum('ms' in contenders.get(peer, {}) for peer in PEERS)} of {len(PEERS)}",
                warm.get("fastest_peer") or "-",
                _cell(warm.get("speedup"), ".2f"),
                _cell((case["default"] or {}).get("speedup"), ".2f"),
                _cell(contenders.get(OURS, {}).get("share_of_dense"), ".0%"),
                _cell(warm.get("saved_over_leanest"), ".2f"),
            ]
        )
    return columns(rows)


def _overlap(overlap: Figures) -> Iterator[str]:
    if overlap["loopback_cost"] is not None:
        yield f"On loopback, overlap changes the time by {overlap['loopback_cost']:+.1%}."
    if overlap["hidden_share"] is not None:
        yield f"On the slow link, overlap hides {overlap['hidden_share']:.0%} of the exchange."


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)

"""Rows as text."""

from benchmarks.harness.rows import Row

_VERDICTS = {True: "met", False: "MISSED", None: "not judged"}


def describe(row: Row) -> str:
    lines, ours = [f"  {row.label}"], row.medians[0]
    for place, ((side, values), middle) in enumerate(zip(row.samples.items(), row.medians, strict=True)):
        if middle is None:
            lines.append(f"    {side:<28}missing: {values}")
            continue
        spread = f"{_number(min(values))} to {_number(max(values))}, n={len(values)}" if len(values) > 1 else ""
        ratio = f"ratio {_ratio(ours / middle)}" if place and ours and middle else ""
        lines.append(f"    {side:<28}{_number(middle):>8} {row.unit:<5} {spread:<28}{ratio}".rstrip())
    if target := row.target:
        limit = f"ratio {_ratio(target.limit)}" if target.is_ratio else f"{target.limit:g} {row.unit}"
        lines.append(f"    target: at most {limit}: {_VERDICTS[row.is_met]}")
    return "\n".join(lines)


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f} (1/{1 / ratio:.1f})" if ratio < 0.6 else f"{ratio:.2f}"

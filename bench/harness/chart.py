"""An SVG chart: for each target that has a baseline, hutch's bar above the baseline's."""

from html import escape

from bench.harness.rows import Row

WIDTH, BARS_AT, BARS_WIDTH, ROW_HEIGHT, TOP = 980, 400, 280, 36, 44
OURS, MISSED, THEIRS = "#1a7f37", "#bf5b04", "#9aa4af"


def draw(rows: list[Row]) -> str:
    shown = [row for row in rows if row.target and row.baseline_figure]
    height = TOP + ROW_HEIGHT * len(shown)
    legend = "hutch is green if it meets its target, else orange. For rates, a longer bar is better."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" '
        'font-size="12" fill="#1f2328">',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="{WIDTH / 2}" y="22" text-anchor="middle">{legend}</text>',
    ]
    for number, row in enumerate(shown):
        y, scale = TOP + number * ROW_HEIGHT, BARS_WIDTH / max(row.figure, row.baseline_figure)
        parts += [
            f'<text x="{BARS_AT - 10}" y="{y + 17}" text-anchor="end">{_plain(row.work)}</text>',
            _bar(y, row.figure * scale, OURS if row.met else MISSED, row.amount(row.figure)),
            _bar(
                y + 14,
                row.baseline_figure * scale,
                THEIRS,
                f"{row.amount(row.baseline_figure)}, {row.baseline}",
            ),
        ]
    return "\n".join([*parts, "</svg>\n"])


def _bar(y: int, length: float, colour: str, caption: str) -> str:
    length = max(length, 1)
    return (
        f'<rect x="{BARS_AT}" y="{y}" width="{length:.1f}" height="12" fill="{colour}"/>'
        f'<text x="{BARS_AT + length + 6:.1f}" y="{y + 10}" font-size="11">{_plain(caption)}</text>'
    )


def _plain(markdown: str) -> str:
    return escape(markdown.replace("`", ""))

"""Detection of a table's numeric columns and best cells, and its export to LaTeX.

The LaTeX needs no package. If graphicx is loaded, a table that is too wide is scaled to fit.
"""

import re
import textwrap
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import starmap, zip_longest
from string import Template

from ctxviolence.learning.metrics import METRICS
from ctxviolence.support.tables import escape_unprintable

Rows = Sequence[Sequence[object]]
CellIndices = list[list[int]]  # [row, column] pairs

_NUMERIC_CELL_PATTERN = re.compile(
    r"[<−+]? ?\d[\d.,]*%?(( ± | to | of | \(|–)[−+]?\d[\d.,]*%?\)?)*"
)
NOT_MEASURED = "not measured"
_MISSING_CELLS = ("–", "", NOT_MEASURED)

_MAX_ROWS_PER_FLOAT = 45
_MIN_COLUMN_WIDTH = 8  # in characters
_MAX_NARROW_WIDTH = 56  # in characters; a wider table spans a two-column page
_FLOAT_TEMPLATE = Template(r"""\begin{$kind}
\centering
\caption{$caption}
\label{tab:$label}
\smallskip
\footnotesize
\renewcommand{\arraystretch}{1.15}
\setlength{\tabcolsep}{4pt}
\sbox0{\begin{tabular}{$columns}
\hline
$head \\
\hline
$body
\hline
\end{tabular}}
\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi
\usebox0
\end{$kind}
""")
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # at the start of a row, [ and * would be parsed as part of \\
        "*": "{*}",
        "±": r"$\pm$",
        "σ": r"$\sigma$",
        "×": r"$\times$",
        "−": "$-$",
        "–": "--",
    }
)


def find_numeric_columns(rows: Rows) -> list[int]:
    return [
        index
        for index, cells in enumerate(zip(*rows, strict=True))
        if all(
            cell in _MISSING_CELLS or _NUMERIC_CELL_PATTERN.fullmatch(str(cell)) for cell in cells
        )
    ]


def find_best_in_rows(rows: Rows, columns: Sequence[int]) -> CellIndices:
    """Return each row's maximum among `columns`."""
    return [
        cell
        for row in range(len(rows))
        for cell in _select_best_cells(rows, [[row, column] for column in columns], max)
    ]


def find_best_in_columns(
    rows: Rows,
    columns: Iterable[int],
    minimized_columns: Collection[int] = (),
    key_column_count: int = 0,
    *,
    get_test_set: Callable[[int, int], Hashable],
) -> CellIndices:
    """Return each column's best cell, per group of rows with equal leading key columns.

    `get_test_set(row, column)` identifies a cell's test clips, and is None for an empty cell. A
    group whose cells have different test sets has no best cell.
    """
    groups: dict[tuple[object, ...], list[int]] = {}
    for row_index, row in enumerate(rows):
        groups.setdefault(tuple(row[:key_column_count]), []).append(row_index)
    return [
        cell
        for column in columns
        for group in groups.values()
        if len({get_test_set(row, column) for row in group} - {None}) == 1
        for cell in _select_best_cells(
            rows, [[row, column] for row in group], min if column in minimized_columns else max
        )
    ]


def find_best_metrics(
    rows: Rows, test_sets: Sequence[Hashable], first_column: int, key_column_count: int = 0
) -> CellIndices:
    """Return the best cells of the `METRICS` columns, given each row's item of `test_sets`."""
    columns = range(first_column, first_column + len(METRICS))
    error_columns = [columns[METRICS.index(name)] for name in ("false_alarm", "miss_alarm")]
    return find_best_in_columns(
        rows, columns, error_columns, key_column_count, get_test_set=lambda row, _: test_sets[row]
    )


def _select_best_cells(
    rows: Rows, cells: CellIndices, select_best: Callable[[Iterable[float]], float]
) -> CellIndices:
    """Compare the rounded values of `cells`. If they are all equal, none is selected."""
    values = {
        (row, column): float(match[0])
        for row, column in cells
        if (match := re.match(r"[\d.]+", str(rows[row][column])))
    }
    if len(set(values.values())) < 2:
        return []
    best_value = select_best(values.values())
    return [list(cell) for cell, value in values.items() if value == best_value]


def escape_latex(text: str) -> str:
    parts = escape_unprintable(text).split("--")  # LaTeX would set two hyphens as one dash
    return "-{}-".join(part.translate(_LATEX_ESCAPES) for part in parts)


def format_latex_table(
    name: str,
    caption: str,
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    best_cells: CellIndices,
) -> str:
    """Return a float with the label `tab:NAME`, and continuation floats if it exceeds a page."""
    if not rows:
        return ""
    numeric_columns = find_numeric_columns(rows)
    columns = [
        _align_numbers(cells) if index in numeric_columns else list(map(escape_latex, cells))
        for index, cells in enumerate(zip(*rows, strict=True))
    ]
    for row, column in best_cells:
        columns[column][row] = rf"\textbf{{{columns[column][row]}}}"
    alignments = "".join("r" if index in numeric_columns else "l" for index in range(len(header)))
    widths = [max(_MIN_COLUMN_WIDTH, *map(len, cells)) for cells in zip(*rows, strict=True)]
    body = [" & ".join(cells) + r" \\" for cells in zip(*columns, strict=True)]
    return "".join(
        _FLOAT_TEMPLATE.substitute(
            kind="table*" if sum(widths) > _MAX_NARROW_WIDTH else "table",
            caption=escape_latex(caption + (" (continued)" if start else "")),
            label=re.sub(r"[\W_]+", "-", name + (f"-{start + 1}" if start else "")).strip("-"),
            columns=alignments,
            head=" & ".join(map(_wrap_header, header, alignments, widths, strict=True)),
            body="\n".join(body[start : start + _MAX_ROWS_PER_FLOAT]),
        )
        for start in range(0, len(body), _MAX_ROWS_PER_FLOAT)
    )


def _wrap_header(title: str, alignment: str, width: int) -> str:
    """Wrap a column's `title` to about `width` characters, in a nested tabular."""
    width = max([width, *map(len, re.split(r"[ -]", title))])
    lines = list(map(escape_latex, textwrap.wrap(title, width, break_long_words=False)))
    if len(lines) < 2:
        return "".join(lines)
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _align_numbers(cells: Sequence[str]) -> list[str]:
    """Pad each cell's numbers after the first with phantom digits, so that they align."""
    tokens = [re.split(r"(−?\d[\d.,]*)", cell) for cell in cells]  # numbers have odd indices
    widest = [max(column, key=len) for column in zip_longest(*tokens, fillvalue="")]

    def pad_token(index: int, token: str) -> str:
        padding = widest[index][: len(widest[index]) - len(token)]
        if padding and index % 2 and index > 1:
            return rf"\phantom{{{escape_latex(padding)}}}{escape_latex(token)}"
        return escape_latex(token)

    return ["".join(starmap(pad_token, enumerate(cell_tokens))) for cell_tokens in tokens]

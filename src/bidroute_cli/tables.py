"""Reads texts from tables and lines as people save them. What is ambiguous raises."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

type Table = dict[str, list[Any]]
type Rows = list[tuple[int, list[str]]]  # each with the number of its first line

_SEPARATORS = ",;\t"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?%?", re.IGNORECASE)
_BLANK = "", "na", "n/a", "nan", "null", "none"  # in a column of numbers
_QUERIES = "query|question"
_TEXT_NAME = re.compile(
    f"({_QUERIES}|text|sentence|review|context|passage|paragraph|content|document|prompt|title|body"
    r"|premise|hypothesis|comment|message|input|description)s?[ _]?\d?",
    re.IGNORECASE,
)
_OTHER_NAME = re.compile(r"(\w+_)?(id|idx|labels?|class|category|target|sentiment)", re.IGNORECASE)


class Columns(NamedTuple):
    """What the user has said of a table."""

    names: list[str]  # of the columns with the samples, or their numbers from 1
    header: bool | None = None


def read_table(path: Path, columns: Columns) -> Table:
    """A file whose name ends in .txt, .csv, .tsv, .json or .jsonl, by its columns."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} isn't in UTF-8 ({error.reason}). Save it so.") from error
    if not text.strip():
        return {}
    if (suffix := path.suffix.lower()) == ".txt":
        return {"text": text.split("\n")}
    if suffix in (".json", ".jsonl"):
        return _objects(path, text)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    rows = _separated(path, text, "\t" if suffix == ".tsv" and "\t" in text else _SEPARATORS)
    return _named(path, rows, columns)


def texts_in(table: Table, source: str, columns: Columns, pairs: bool) -> list[Any]:
    """The texts, or pairs of them, in the columns that were named or that must be meant."""
    found = [name for name, values in table.items() if _is_text(values)]
    if not found:
        raise ValueError(f"{source} has no texts. It needs a few hundred samples.")
    likely = [name for name in found if not _OTHER_NAME.fullmatch(name)] or found
    names = [column_named(table, name, source) for name in columns.names]
    if not names and len(likely) == 1 + pairs and (not pairs or re.match(_QUERIES, likely[0])):
        names = likely
    if not {*names} <= {*found} or len(names) not in ((2,) if pairs else (1, 2)):
        how = "the query's with --column, and then the text's" if pairs else "one with --column"
        raise ValueError(f"{source} has texts in the columns {found}. Name {how}.")
    cells = ([_text(value) for value in table[name]] for name in names)
    return [row if row[1:] else row[0] for row in zip(*cells, strict=True) if all(row)]


def column_named(table: Any, name: str, source: str) -> str:
    """The column that `name` means: itself in any case, or the one of that number."""
    names = list(table)
    alike = [name] if name in names else [n for n in names if n.casefold() == name.casefold()]
    if len(alike) == 1:
        return str(alike[0])
    if name.isdecimal() and 1 <= int(name) <= len(names):
        return str(names[int(name) - 1])
    raise ValueError(f"{source} has no column {name!r}. It has {names}.")


def _text(value: Any) -> str:
    return "" if value is None else str(value).strip()


def _is_text(values: list[Any]) -> bool:
    plain = all(isinstance(value, str | int | float | None) for value in values)
    given = [value for value in values if isinstance(value, str) and value.strip()]
    return plain and bool(given) and not _are_numbers(given)


def _are_numbers(cells: list[str]) -> bool:
    given = [cell.strip() for cell in cells if cell.strip().casefold() not in _BLANK]
    return bool(given) and all(map(_NUMBER.fullmatch, given))


def _objects(path: Path, text: str) -> Table:
    """One list, or a value on each line. Each value is an object, or a text."""
    lines = [(1, text)] if text.lstrip().startswith("[") else enumerate(text.split("\n"), 1)
    values: list[Any] = []
    for number, line in lines:
        try:
            value = json.loads(line) if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(
                f"Line {number + error.lineno - 1} of {path} isn't JSON: {error.msg}. It needs one "
                "object on each line, or one list of objects."
            ) from error
        values += value if isinstance(value, list) else [value]
    rows = [value if isinstance(value, dict) else {"text": value} for value in values]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _separated(path: Path, text: str, separators: str) -> Rows:
    """The rows, by the one separator and the one kind of quoting under which they are alike."""
    if hint := re.match(r"sep=(.)\n", text):  # as Excel reads it
        text, separators = "\n" + text[hint.end() :], hint[1]
    first = re.sub(r'"[^"]*"', "text", text.lstrip()).partition("\n")[0]
    used = [each for each in separators if each in first.rstrip(separators + " ")]
    if not used:
        readings = _one_column(text, first[-1:] if first.endswith((*separators,)) else "")
        # In a CSV file, a text in quotation marks may well have several lines.
        return _unambiguous(path, readings) if path.suffix.lower() == ".tsv" else readings[0]
    tries = [
        _rows(text, separator, quoting)
        for separator in used
        # A tab is rare in a text, so many programs write such files with no quoting.
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE)[: 1 + (separator == "\t")]
    ]
    good = [rows for rows in tries if not isinstance(rows, int) and not _odd_line(rows)]
    if not good:
        line = max(rows if isinstance(rows, int) else _odd_line(rows) for rows in tries)
        raise ValueError(
            f"Line {line} of {path} doesn't have the columns of the first line. Put quotation "
            "marks around a text that holds a separator, and double those within it. A file with "
            "just one text on each line can be named .txt."
        )
    if len(good) > 1 and len(used) > 1:
        raise ValueError(f"Each of {used} could separate the columns of {path}. Quote its texts.")
    return _unambiguous(path, good)


def _one_column(text: str, trailing: str) -> list[Rows]:
    """A separator is then part of a text, unless it ends the first line, and so every line."""
    if trailing:
        text = re.sub(f"{re.escape(trailing)}+$", "", text, flags=re.MULTILINE)
    tries = (_rows(text, "\0", quoting) for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE))
    return [rows for rows in tries if not isinstance(rows, int)]


def _unambiguous(path: Path, readings: list[Rows]) -> Rows:
    quoted, plain = readings[0], readings[-1]
    if swallowed := {line for line, _ in plain} - {line for line, _ in quoted}:
        raise ValueError(
            f"Line {min(swallowed)} of {path} is either a row, or part of a text that a quotation "
            "mark opens before it. Save the file as CSV or JSON Lines."
        )
    return quoted


def _rows(text: str, separator: str, quoting: Any) -> Rows | int:
    """The rows that aren't empty, or the line of one whose quotation marks don't close."""
    options = {"quoting": quoting, "strict": True, "skipinitialspace": True}
    reader = csv.reader(io.StringIO(text), delimiter=separator, **options)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        return line
    return rows


def _width(cells: list[str]) -> int:
    return max(at for at, cell in enumerate(cells, 1) if cell.strip())


def _odd_line(rows: Rows) -> int:
    """The first line with other columns than the first row's, less empty ones at its end, or 0."""
    least, most = _width(rows[0][1]), len(rows[0][1])
    return next((line for line, cells in rows if len(cells) < least or _width(cells) > most), 0)


def _named(path: Path, rows: Rows, columns: Columns) -> Table:
    if not rows:
        return {}
    width = max(_width(cells) for _, cells in rows)
    cells = [[*row, *[""] * width][:width] for _, row in rows]
    first = [cell.strip() for cell in cells[0]]
    header = _has_header(path, cells, columns) if columns.header is None else columns.header
    names = [
        name if header and name and first.count(name) == 1 else str(number)
        for number, name in enumerate(first, 1)
    ]
    return {name: [row[at] for row in cells[header:]] for at, name in enumerate(names)}


def _has_header(path: Path, rows: list[list[str]], columns: Columns) -> bool:
    first = [cell.strip().casefold() for cell in rows[0]]
    if any(name.casefold() in first and not name.isdecimal() for name in columns.names):
        return True
    if any(map(_TEXT_NAME.fullmatch, first)):
        return True
    # Above a column of numbers stands either a name or another number.
    tops = {
        _are_numbers([top])
        for at, top in enumerate(first)
        if top not in _BLANK and _are_numbers([row[at] for row in rows[1:]])
    }
    if len(tops) != 1:
        raise ValueError(
            f"The first line of {path}, {rows[0]}, could be the columns' names or a sample. Pass "
            "--header or --no-header. If it is a title above the table, delete it."
        )
    return not tops.pop()

"""Reads the entries of a JSON, CSV or plain file one at a time, so memory holds only one.

A fault in the file is a ValueError whose message starts with the place.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

Entries = Iterator[tuple[Any, str]]  # Each entry comes with its place, such as "line 7".

MAX_ENTRY = 2**25  # These characters make about eight million tokens.
TOO_DEEP = "nested too deeply to be a request"
_CHUNK = 2**16
_OPENS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"])')  # "[INST] Hello" is a plain line.
_NOT_SPACE = re.compile(r"\S")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # Undecodable bytes are read as these surrogates.
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_TOTALS = ("total", "totals", "grand total", "sum", "average")
_TEXT_COLUMNS = ("prompt", "stop", "suffix", "user", "model")  # A number in these is still text.


def read_entries(path: Path) -> Entries:
    with path.open("rb") as raw:
        start = raw.peek()  # A pipe cannot be read twice.
        encoding = json.detect_encoding(start)
        head = start.decode(encoding, errors="ignore").lstrip()
        file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
        suffix = path.suffix.lower()
        try:
            if suffix in (".json", ".jsonl", ".ndjson") or _OPENS_JSON.match(head):
                yield from _JsonReader(file).entries()
            elif suffix in (".csv", ".tsv") or _header(re.split("[\r\n]", head)[0]):
                yield from _table_rows(_lines(file))
            else:
                for number, line in enumerate(_lines(file), 1):
                    if text := line.strip():
                        yield text, f"line {number}"
        except UnicodeDecodeError as error:
            raise ValueError(f"read as {encoding}: {error.reason}. Save it as UTF-8.") from None


def _lines(file: TextIO) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := file.readline(MAX_ENTRY + 1)):
            return
        _require_text(line, number)
        if len(line) > MAX_ENTRY:
            raise _too_long(f"line {number}")
        yield line


def _require_text(text: str, first_line: int) -> None:
    if match := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, match.start())
        cause = "holds a NUL, which text does not" if match[0] == "\0" else "not UTF-8"
        raise ValueError(f"line {line}: {cause}. Save the file as JSON, CSV or lines, in UTF-8.")


def _too_long(place: str) -> ValueError:
    return ValueError(f"{place}: one entry has more than {MAX_ENTRY:,} characters")


class _JsonReader:
    """Reads one array, or a sequence of values such as JSON Lines, through a sliding window."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._decoder = file, json.JSONDecoder()
        self._window, self._position = "", 0
        self._line = 1  # This is the line that the position is on.

    def entries(self) -> Entries:
        if self._peek() == "[":
            yield from self._array()
            if self._peek():
                raise ValueError(f"line {self._line}: not JSON (text follows the array)")
        while self._peek():
            place = f"line {self._line}"
            yield self._value(place), place

    def _array(self) -> Entries:
        self._position += 1
        for number in itertools.count(1):
            if self._peek() == "]":
                self._position += 1
                return
            yield self._value(f"entry {number}"), f"entry {number}"
            if self._peek() == ",":
                self._position += 1
            elif self._peek() != "]":
                raise ValueError(f"line {self._line}: not JSON (no , or ] after entry {number})")

    def _value(self, place: str) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                # The window may end inside a string, or inside a short token such as `false`.
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if is_cut and len(self._window) - self._position > MAX_ENTRY:
                    raise _too_long(place) from None
                if not (is_cut and self._read_more()):
                    raise self._not_json(error, place) from None
            except RecursionError:
                raise ValueError(f"{place}: {TOO_DEEP}") from None
            except ValueError:
                raise ValueError(f"{place}: a number has too many digits") from None
            else:
                self._advance_to(end)
                return value

    def _not_json(self, error: json.JSONDecodeError, place: str) -> ValueError:
        line = self._line + error.doc.count("\n", self._position, error.pos)
        cause = error.msg.removesuffix(" at")
        text = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        within = "" if place == f"line {line}" else f", in the request at {place}"
        where = repr(text) if text else "the end of the line"
        return ValueError(f"line {line}: not JSON ({cause} at {where}{within})")

    def _peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the file."""
        while not (match := _NOT_SPACE.search(self._window, self._position)):
            self._advance_to(len(self._window))
            if not self._read_more():
                return ""
        self._advance_to(match.start())
        return match[0]

    def _advance_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles the unread text, so that parsing a long entry again takes linear time in all."""
        unread = self._window[self._position :]
        more = self._file.read(max(_CHUNK, min(len(unread), MAX_ENTRY - len(unread))))
        if not more:
            return False
        _require_text(more, self._line + unread.count("\n"))
        self._window, self._position = unread + more, 0
        return True


def _table_rows(lines: Iterator[str]) -> Entries:
    header_line, delimiter, columns = _find_header(lines)
    csv.field_size_limit(MAX_ENTRY)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"line {header_line + reader.line_num + 1}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise ValueError(f"{place}: not CSV ({error}). Check its quotes.") from None
        if row is None:
            return
        cells = [cell.strip() for cell in row]
        # Files that were joined repeat their header, and a table from a chat ends with a fence.
        if "".join(cells) in ("", "```") or list(map(_column_name, cells)) == columns:
            continue
        if any(cells[len(columns) :]):
            raise ValueError(
                f"{place}: {len(cells)} cells under {len(columns)} columns. "
                f"Put quotes around text that holds {delimiter!r}."
            )
        named = {name: text for name, text in zip(columns, cells, strict=False) if name and text}
        if "prompt" not in named:
            raise ValueError(f"{place}: the row has cells, but its prompt is empty")
        if len(named) > 1 and named["prompt"].lower().rstrip(":") in _TOTALS:
            raise ValueError(f"{place}: this looks like a row of totals, not a request. Delete it.")
        yield {name: _cell(name, text, place) for name, text in named.items()}, place


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Skips any title above the header. Returns its line, its delimiter and its columns."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), 1):
        first = first or line.strip()
        if header := _header(line):
            delimiter, columns = header
            if twice := [name for name in columns if name and columns.count(name) > 1]:
                raise ValueError(f"line {number}: two columns are named {twice[0]!r}")
            return number, delimiter, columns
    if not first:
        raise ValueError("header: the file is empty")
    raise ValueError(
        f'header: no column is named "prompt". The table starts with {first[:80]!r}. '
        "Name the column, or for one prompt a line, rename the file to .txt."
    )


def _header(line: str) -> tuple[str, list[str]] | None:
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line[:_CHUNK]], delimiter=delimiter, skipinitialspace=True), [])
        if "prompt" in (columns := list(map(_column_name, cells))) and len(columns) > 1:
            return delimiter, columns
    # One column needs no delimiter, so any comma in it is text. No line holds a NUL.
    return ("\0", ["prompt"]) if _column_name(line.strip().strip('"')) == "prompt" else None


def _column_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell[:100].strip().lower())
    return "prompt" if name == "prompts" else name


def _cell(column: str, text: str, place: str) -> Any:
    """A cell is text, unless it holds JSON. Decimals stay text, as their spelling matters."""
    if column in _TEXT_COLUMNS and not (column == "stop" and text.startswith('["')):
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return json.loads(text, parse_float=float if text[0] in "[{" else str)
    except ValueError:
        return text
    except RecursionError:
        raise ValueError(f"{place}: {TOO_DEEP}") from None

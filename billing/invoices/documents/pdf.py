import tempfile
import unicodedata
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from fpdf import FPDF

from saltgate.billing.invoices.documents.content import Column, DocumentContent, Pairs
from saltgate.billing.invoices.documents.fonts import FAMILY, add_fonts, has_glyph

Color = tuple[int, int, int]

_INK, _GREY, _RULE, _RED = (28, 35, 45), (92, 102, 117), (221, 225, 230), (180, 35, 24)
_SIZE = 8.5  # points; all other lengths are millimetres
_MARGIN, _LINE, _PADDING, _GAP = 18, 4.2, 1.3, 7
_PAGE_COUNT = "\1\1\1"  # fpdf's own placeholder could be in a name
_PAIR = Column("", 55), Column("", 45, is_number=True)
_WIDE_PAIR = Column("", 75), Column("", 25, is_number=True)


def as_pdf(document: DocumentContent) -> bytes:
    """Render the document as a PDF. The same content gives the same bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        pdf = _Pages(document)
        add_fonts(pdf, "".join(_texts(astuple(document))), Path(scratch))
        pdf.lay_out()
        return bytes(pdf.output())


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for part in value for text in _texts(part)]
    return [unicodedata.normalize("NFC", value)] if isinstance(value, str) else []


class _Pages(FPDF):
    def __init__(self, document: DocumentContent) -> None:
        super().__init__(format="A4")
        self._document = document
        self._repeated: Sequence[Column] = ()
        self.c_margin = 0
        self.alias_nb_pages(_PAGE_COUNT)
        self.set_margin(_MARGIN)
        self.set_auto_page_break(False, margin=_MARGIN + 4)
        self.set_title(document.name)
        self.set_creator("Saltgate")
        self.set_lang("en")
        self.set_creation_date(document.made_at)

    def lay_out(self) -> None:
        document = self._document
        self.add_page()
        self._heading()
        for fact in document.facts:
            self._row(fact, (Column("", 13), Column("", 87)), padding=0.2)
        self._parties()
        self._lines()
        self._pairs(document.totals, _PAIR, indent=self.epw / 2)
        for summary in document.summaries:
            self.y += _GAP
            self._make_room(5 * (_LINE + 2 * _PADDING))
            self._row([summary.heading], [Column("", 100)], color=_GREY, bold=True, ruled=True)
            self._pairs(summary.rows, _WIDE_PAIR)
        self.y += _GAP
        for note in document.notes:
            self._row([note], [Column("", 100)], color=_GREY)

    def footer(self) -> None:
        self._style(color=_GREY)
        self.set_y(-_MARGIN)
        name = self._document.name + (" (void)" if self._document.mark == "Void" else "")
        self.cell(self.epw, _LINE, f"{name} \N{MIDDLE DOT} Page {self.page_no()} of {_PAGE_COUNT}")

    def _heading(self) -> None:
        self._style(bold=True, size=22)
        self.cell(self.epw / 2, 10, self._document.title)
        self._style(bold=True, size=22, color=_RED)
        self.cell(self.epw / 2, 10, (self._document.mark or "").upper(), align="R")
        self.ln(14)

    def _parties(self) -> None:
        parties, halves = self._document.parties, [Column("", 50)] * len(self._document.parties)
        self.y += _GAP
        self._row(list(parties), halves, color=_GREY, padding=0.4)
        self._row([lines[0] for lines in parties.values()], halves, bold=True, padding=0)
        self._row(["\n".join(lines[1:]) for lines in parties.values()], halves, padding=0)
        self.y += _GAP

    def _lines(self) -> None:
        self._column_headings(columns := self._document.columns)
        self._repeated = columns
        for row in self._document.rows:
            self._row(row, columns, ruled=True)
        self._repeated = ()
        self.y += 2
        self._make_room(len(self._document.totals) * (_LINE + 2 * _PADDING))

    def _column_headings(self, columns: Sequence[Column]) -> None:
        self._row([column.heading for column in columns], columns, color=_GREY, bold=True, ruled=True)

    def _pairs(self, pairs: Pairs, columns: Sequence[Column], indent: float = 0) -> None:
        for number, pair in enumerate(pairs, 1):
            self._row(pair, columns, indent=indent, bold=number == len(pairs), ruled=number < len(pairs))

    def _row(
        self,
        cells: Sequence[str],
        columns: Sequence[Column],
        *,
        color: Color = _INK,
        bold: bool = False,
        ruled: bool = False,
        padding: float = _PADDING,
        indent: float = 0,
    ) -> None:
        """Draw one row of a table, which is never split between pages."""
        self._style(color=color, bold=bold)
        widths = [(self.epw - indent) * column.share / 100 for column in columns]
        wrapped = [
            [text] if column.is_number else self._wrap(self._settable(text), width - 3)
            for text, column, width in zip(cells, columns, widths, strict=True)
        ]
        height = max(map(len, wrapped)) * _LINE + 2 * padding
        self._make_room(height)
        top, left = self.y, _MARGIN + indent
        for lines, column, width in zip(wrapped, columns, widths, strict=True):
            self._style(color=color, bold=bold)
            if column.is_number and (needed := self.get_string_width(lines[0])) > width - 2:
                self.set_font_size(_SIZE * (width - 2) / needed)  # a number is not broken in two
            for index, line in enumerate(lines):
                self.set_xy(left, top + padding + index * _LINE)
                self.cell(width, _LINE, line, align="R" if column.is_number else "L")
            left += width
        self.set_y(top + height)
        if ruled:
            self.set_draw_color(*_RULE)
            self.line(_MARGIN + indent, self.y, self.w - _MARGIN, self.y)

    def _wrap(self, text: str, width: float) -> list[str]:
        if text.isascii() and "\n" not in text and self.get_string_width(text) <= width:
            return [text]
        lines = self.multi_cell(width, _LINE, text, align="L", dry_run=True, output="LINES")
        assert isinstance(lines, list)
        return lines

    def _settable(self, text: str) -> str:
        """Replace each character that no font has by its code point, as it would otherwise vanish."""
        return "".join(
            one if one == "\n" or has_glyph(self, one) or not one.isprintable() else f"[U+{ord(one):04X}]"
            for one in unicodedata.normalize("NFC", text)
        )

    def _make_room(self, height: float) -> None:
        if self.y + height > self.page_break_trigger:
            self.add_page()
            if self._repeated:
                self._column_headings(self._repeated)

    def _style(self, *, color: Color = _INK, bold: bool = False, size: float = _SIZE) -> None:
        self.set_font(FAMILY, "B" if bold else "", size)
        self.set_text_color(*color)

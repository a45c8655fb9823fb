"""The PDF's fonts: FiraGO for Latin, Greek, Cyrillic, Arabic, Hebrew, Thai and more, and Noto for CJK."""

import logging
import unicodedata
from pathlib import Path

import noto_cjk_sans_jp_regular
import pymupdf_fonts
from fpdf import FPDF
from fpdf.fonts import TTFFont

FAMILY = "firago"

_FALLBACK = "noto"

logging.getLogger("fontTools").setLevel(logging.ERROR)  # it reports each table that it leaves out


def add_fonts(pdf: FPDF, text: str, scratch: Path) -> None:
    """Add the fonts that `text` needs. Their files in `scratch` must stay until the PDF is written."""
    for style, name in (("", "figo"), ("B", "figbo")):
        (file := scratch / f"{name}.ttf").write_bytes(pymupdf_fonts.myfont(name))
        pdf.add_font(FAMILY, style, file)
    characters = set(text) - {"\n"}
    if not all(has_glyph(pdf, character) for character in characters):
        pdf.add_font(_FALLBACK, "", noto_cjk_sans_jp_regular.FONT_PATH)
        pdf.set_fallback_fonts([_FALLBACK], exact_match=False)
    pdf.set_text_shaping(any(map(_needs_shaping, characters)))  # it is slow


def has_glyph(pdf: FPDF, character: str) -> bool:
    return any(isinstance(font, TTFFont) and ord(character) in font.cmap for font in pdf.fonts.values())


def _needs_shaping(character: str) -> bool:
    return unicodedata.bidirectional(character) in ("R", "AL") or unicodedata.category(character)[0] == "M"

"""Make small workbooks and Parquet files, as bytes."""

import io
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pyarrow
from pyarrow import parquet

_ODS = "application/vnd.oasis.opendocument.spreadsheet"


def xlsx(*rows, hidden=(), **sheets):
    """A cell that is a tuple has a value and a number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, content in (sheets or {"Sheet": rows}).items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for number, row in enumerate(content, 1):
            for column, given in enumerate(row, 1):
                cell = sheet.cell(number, column, given[0] if isinstance(given, tuple) else given)
                if isinstance(given, tuple):
                    cell.number_format = given[1]
                if cell.data_type == "f":
                    cell.data_type = "s"
    book.save(file := io.BytesIO())
    return file.getvalue()


def ods(rows):
    """`rows` is the XML inside the one table."""
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    table = f'<office:spreadsheet><table:table table:name="Sheet">{rows}</table:table></office:spreadsheet>'
    content = f"<office:document-content {spaces}><office:body>{table}</office:body></office:document-content>"
    return zipped({"mimetype": _ODS, "META-INF/manifest.xml": "<manifest/>", "content.xml": content})


def zipped(parts):
    with ZipFile(file := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def unzipped(data):
    with ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def as_parquet(**columns):
    parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()

"""Writing .xlsx and .ods files."""

import io
from zipfile import ZipFile

import openpyxl


def xlsx(sheets, hidden=(), merged=()):
    """The bytes of a workbook with these rows in each sheet."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def ods(rows):
    """The bytes of an OpenDocument sheet. A cell is text, (text, the rows that it spans), or None if it is covered."""

    def cell(value):
        if value is None:
            return "<table:covered-table-cell/>"
        text, height = value if isinstance(value, tuple) else (value, 1)
        attributes = f'office:value-type="string" table:number-rows-spanned="{height}"'
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    blank = '<table:table-cell table:number-columns-repeated="2"/>'
    top = f'<table:table-row table:number-rows-repeated="3">{blank}</table:table-row>'
    rows = top + "".join(f"<table:table-row>{blank}{''.join(map(cell, row))}</table:table-row>" for row in rows)
    with ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Sheet">{rows}</table:table>')
    return file.getvalue()


def edited(content, changes):
    """The workbook with each of `changes` made in its XML."""
    with ZipFile(io.BytesIO(content)) as old, ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            text = old.read(name).decode().replace("<v></v>", "<v/>").replace("<v />", "<v/>")
            for before, after in changes.items():
                text = text.replace(before, after)
            new.writestr(name, text)
    return file.getvalue()

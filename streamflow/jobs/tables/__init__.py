"""A job's results as a table: the input's columns, then the answers, what validators added, and any error.

`write` makes the table's rows of a job's records, lays out its columns and writes CSV and TSV; `excel` and `arrow` are
the other writers. To add a format, name it in `formats` and give `write._open_writer` a `Writer` for it.
"""

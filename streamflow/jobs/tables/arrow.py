"""A table in Arrow and Parquet. A column keeps the type that the input gave it, or else takes that of its values."""

from collections.abc import Callable
from contextlib import suppress
from datetime import time, timedelta
from types import NoneType
from typing import Any, BinaryIO
from uuid import UUID

import msgspec

from streamflow.errors import MissingExtraError
from streamflow.jobs.inputs.opening import Columns
from streamflow.jobs.tables.formats import INPUT, Key, TableReport, as_text

try:
    import pyarrow as pa
    import pyarrow.json
    import pyarrow.parquet
    from pyarrow import types
except ImportError:
    raise MissingExtraError("A table in Arrow or Parquet", "parquet") from None

_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError, AttributeError, msgspec.MsgspecError)
# Objects whose keys are data would make a struct with a field for every key.
_LONGEST_TYPE = 10_000
_PARSED_BY_ARROW = (types.is_timestamp, types.is_date, types.is_decimal)
_BINARY = (types.is_binary, types.is_large_binary, types.is_fixed_size_binary, types.is_binary_view)
_LISTS = (types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view)
_INFERRED = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_SIMPLE = {kind.id: plain for plain, kind in _INFERRED.items()} | {pa.large_string().id: str}
_VALUES_PER_LINE = 64

_encode_lines = msgspec.json.Encoder().encode_lines


class _Typed:
    """Chooses each column's type. Values that share none, such as numbers among words, make a column of text."""

    needs_large_batches = True  # each is a row group

    def __init__(self, columns: Columns) -> None:
        self._declared = {(INPUT, name): kind for name, kind in _declared_types(columns).items()}
        self._inferred: dict[Key, pa.DataType | None] = {}  # None for text of any value
        self._converted: dict[Key, tuple[list[Any], pa.Array]] = {}

    def widen(self, key: Key, values: list[Any]) -> bool:
        if key in self._declared:
            with suppress(*_ERRORS):
                self._converted[key] = values, _restored(values, self._declared[key])
                return False
            del self._declared[key]
            self._inferred[key] = None
            return True
        before = self._type(key)
        if (known := self._inferred.get(key, pa.null())) is not None:
            self._inferred[key] = _widened(known, values)
        return bool(self._type(key) != before)

    def start(self, file: BinaryIO, names: dict[Key, str]) -> None:
        self._keys = list(names)
        self._schema = pa.schema([(name, self._type(key)) for key, name in names.items()])

    def _type(self, key: Key) -> pa.DataType:
        if key in self._declared:
            return self._declared[key]
        kind = self._inferred.get(key)
        return pa.string() if kind is None or types.is_null(kind) else kind

    def _table(self, columns: list[list[Any]]) -> pa.Table:
        return pa.table([self._array(*column) for column in zip(self._keys, columns, strict=True)], self._schema)

    def _array(self, key: Key, values: list[Any]) -> pa.Array:
        if key in self._declared:
            seen, array = self._converted.get(key, (None, None))
            return array if seen is values else pa.nulls(len(values), self._declared[key])
        if self._inferred.get(key) is None:
            values = list(map(as_text, values))
        return _to_array(values, self._type(key))


class ParquetWriter(_Typed):
    _writer: Any = None

    def start(self, file: BinaryIO, names: dict[Key, str]) -> None:
        super().start(file, names)
        self._writer = pyarrow.parquet.ParquetWriter(file, self._schema, compression="zstd")

    def write(self, columns: list[list[Any]]) -> None:
        self._writer.write_table(self._table(columns))

    def finish(self, rows: int) -> TableReport:
        self._writer.close()
        return TableReport(rows)

    def close(self) -> None:
        if self._writer is not None:
            with suppress(OSError):  # it has failed already
                self._writer.close()


class TableMaker(_Typed):
    def start(self, file: BinaryIO, names: dict[Key, str]) -> None:
        super().start(file, names)
        self._parts = [pa.Table.from_batches([], self._schema)]

    def write(self, columns: list[list[Any]]) -> None:
        self._parts.append(self._table(columns))

    def finish(self, rows: int) -> TableReport:
        self.table = pa.concat_tables(self._parts[1:] or self._parts)
        return TableReport(rows)

    def close(self) -> None:
        pass


def _declared_types(columns: Columns) -> dict[str, pa.DataType]:
    """The types on which all of the input's files agree."""
    declared: dict[str, pa.DataType | None] = {}
    for schema in columns.schemas if columns.formats <= {"parquet", "frame"} else ():
        for field in pa.ipc.read_schema(pa.py_buffer(schema)):
            known = declared.get(field.name, pa.null())
            declared[field.name] = None if known is None else _common(known, field.type)
    return {name: kind for name, kind in declared.items() if kind is not None and _is_storable(kind)}


def _common(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    try:
        return pa.unify_schemas([pa.schema({"": one}), pa.schema({"": other})], promote_options="permissive").types[0]
    except _ERRORS:
        return None


def _is_storable(kind: pa.DataType) -> bool:
    """Whether a column can have this type. Parquet has no union and no object without keys, for example."""
    if kind.id in _SIMPLE or types.is_null(kind):
        return True
    try:
        pyarrow.parquet.write_table(pa.table({"": pa.array([None], kind)}), pa.MockOutputStream())
    except _ERRORS:
        return False
    return len(str(kind)) < _LONGEST_TYPE


def _widened(known: pa.DataType, values: list[Any]) -> pa.DataType | None:
    kinds = set(map(type, values)) - {NoneType}
    if len(kinds) > 1 and kinds != {int, float}:
        return None
    if not kinds:
        return known
    try:
        found = _INFERRED.get(float if float in kinds else kinds.pop()) or pa.array(values).type
        if (common := _common(known, found)) is None or not _is_storable(common):
            return None
        if common != found or found in (pa.int64(), pa.float64()):
            _to_array(values, common)  # a large integer may not fit, and has no float
    except _ERRORS:
        return None
    return common


def _to_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Simple values go through Arrow's JSON reader, since `pa.array` imports pandas, which takes 0.2 s and 50 MB."""
    if kind.id in _SIMPLE and {_SIMPLE[kind.id], NoneType}.issuperset(map(type, values)):
        starts = range(0, len(values), _VALUES_PER_LINE)
        data = _encode_lines({"": values[start : start + _VALUES_PER_LINE]} for start in starts)
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        parsing = pyarrow.json.ParseOptions(explicit_schema=pa.schema({"": pa.list_(kind)}))
        with suppress(pa.ArrowInvalid):  # a line is too long for it, or an integer too large
            array = pyarrow.json.read_json(pa.BufferReader(data), reading, parsing).column(0).chunk(0).values
            if len(array) == len(values) and array.null_count == values.count(None):  # JSON makes NaN a null
                return array
    return pa.array(values, kind)


def _restored(values: list[Any], kind: pa.DataType) -> pa.Array:
    """An array of the input's type, from values that have been through JSON."""
    if types.is_dictionary(kind):
        return _restored(values, kind.value_type).dictionary_encode().cast(kind)
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            values = _each(lambda text: UUID(text).bytes)(values)
        return pa.ExtensionArray.from_storage(kind, _restored(values, kind.storage_type))
    if any(test(kind) for test in _PARSED_BY_ARROW):
        return pa.array(list(map(as_text, values)), pa.string()).cast(kind)
    restore = _restorer(kind)
    return _to_array(values if restore is None else _each(restore)(values), kind)


def _restorer(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """What gives a value its type back, or None if JSON has lost nothing of it."""
    if any(test(kind) for test in _PARSED_BY_ARROW):
        return lambda text: pa.scalar(text).cast(kind)
    if types.is_time(kind) or types.is_duration(kind) or any(test(kind) for test in _BINARY):
        plain = time if types.is_time(kind) else timedelta if types.is_duration(kind) else bytes
        return lambda value: msgspec.convert(value, plain)
    if types.is_map(kind):
        entry = _restorer(pa.struct({"key": kind.key_type, "value": kind.item_type})) or (lambda pair: pair)
        return lambda pairs: [entry({"key": key, "value": value}) for key, value in pairs]
    if any(test(kind) for test in _LISTS):
        item = _restorer(kind.value_type)
        return item and _each(item)
    if types.is_struct(kind) and (fields := {each.name: found for each in kind if (found := _restorer(each.type))}):
        return lambda row: row | {name: fields[name](row[name]) for name in fields if row.get(name) is not None}
    return None


def _each(restore: Callable[[Any], Any]) -> Callable[[list[Any]], list[Any]]:
    return lambda values: [None if value is None else restore(value) for value in values]

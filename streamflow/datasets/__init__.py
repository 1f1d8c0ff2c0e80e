"""Finished and unfinished datasets: what is in them, and the formats that trainers load."""

from streamflow.datasets.dataset import DatasetError
from streamflow.datasets.export import ExportResult, export_dataset
from streamflow.datasets.inspect import inspect_dataset, read_row
from streamflow.datasets.merge import MergeResult, merge_shards
from streamflow.datasets.summary import Summary

__all__ = [
    "DatasetError",
    "ExportResult",
    "MergeResult",
    "Summary",
    "export_dataset",
    "inspect_dataset",
    "merge_shards",
    "read_row",
]

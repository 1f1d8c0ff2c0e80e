"""How a job can fail."""

from typing import TYPE_CHECKING

from streamflow.errors import Disposition, StreamflowError

if TYPE_CHECKING:
    from streamflow.jobs.progress import JobResult


class JobStoppedError(StreamflowError):
    """The job stopped for a reason that is about no single row. The same command continues it."""

    code = "stopped"
    disposition = Disposition.STOP_JOB


class RecordError(StreamflowError):
    """A pipeline or a stage made something that is not a valid record."""

    code = "invalid_record"


class IncompleteError(StreamflowError):
    """The dataset was written, but with fewer rows than were asked for. `result` has the counts."""

    code = "target_missed"

    def __init__(self, message: str, result: "JobResult") -> None:
        super().__init__(message)
        self.result = result


class RowsFailedError(IncompleteError):
    """The dataset was written without the rows that failed."""

    code = "rows_failed"

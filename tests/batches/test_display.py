from streamflow.jobs.display import Display
from streamflow.jobs.progress import BatchProgress, Progress
from streamflow.llm.usage import Usage


def test_each_batch_is_shown_as_text_and_no_time_is_foretold(capsys):
    batches = (BatchProgress("batch_1", "in_progress", 50_000, 1200), BatchProgress("\x1b[2J", "uploading", 7, 0))
    Display(shown=True)(Progress(60_000, 60_000, 9, 9, 0, 0, 0, 60_000, Usage(), 99.0, None, 0, 0, batches))
    assert capsys.readouterr().err.strip().split("; ") == [
        "9 of 60,000 rows",
        "9 written",
        "50,007 in batches",
        "batch_1: in progress, 1,200 of 50,000",
        r"\x1b[2J: uploading, 0 of 7",
    ]

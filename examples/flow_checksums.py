"""Find duplicate files under a folder, hashing in threads: python examples/flow_checksums.py [FOLDER]"""

import asyncio
import hashlib
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from streamflow import Flow


def checksum(path: Path) -> tuple[str, Path]:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest(), path


async def main(paths: Flow[Path]) -> None:
    copies = defaultdict(list)
    with ThreadPoolExecutor(4) as threads:
        flow = (
            paths.filter(Path.is_file, name="list")
            .map(checksum, concurrency=4, executor=threads, name="hash")
            .catch(lambda error, path: print(f"skipped: {error}", file=sys.stderr), on=OSError)
        )
        async with flow.open() as checksums:
            async for digest, path in checksums:
                copies[digest].append(str(path))
    for same in copies.values():
        if len(same) > 1:
            print("identical:", same)
    print(checksums.report())


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    asyncio.run(main(Flow(folder.rglob("*"))))

"""A script: `reaper.py FD PROGRAM...` runs the program until it exits or FD closes, then kills all that it started.

FD is a pipe from streamflow, which the kernel closes even after a SIGKILL. On Linux every orphan becomes a child of
this process, so one that has left its process group is found too. Each command starts it, so it imports little.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`, which takes longer than all the rest
import ctypes
import os
import select
import sys

_SET_CHILD_SUBREAPER = 36


def main(lifeline: int, arguments: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(lifeline, False)
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    _signal.set_wakeup_fd(wakeup)
    for number in (_signal.SIGCHLD, _signal.SIGTERM):
        _signal.signal(number, lambda *_: None)
    try:
        restored = (_signal.SIGPIPE, _signal.SIGXFSZ)  # Python ignores these, and a child would inherit that
        program = os.posix_spawnp(arguments[0], arguments, os.environ, setpgroup=0, setsigdef=restored)
    except OSError as error:
        print(f"{arguments[0]}: {error.strerror}", file=sys.stderr)
        return 127
    try:
        return _watch(program, lifeline, signalled)
    finally:
        _kill(-program)
        _kill_children()


def _watch(program: int, lifeline: int, signalled: int) -> int:
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    poll.register(signalled, select.POLLIN)
    while lifeline not in dict(poll.poll()) and _signal.SIGTERM not in os.read(signalled, 4096):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == program:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
    return 128 + int(_signal.SIGKILL)


def _kill_children() -> None:
    try:
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in _children():
                    _kill(child)
                os.wait()
    except ChildProcessError:
        return


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):  # noqa: PTH208
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except OSError:
            continue
    return found


def _kill(process: int) -> None:
    try:
        os.kill(process, _signal.SIGKILL)
    except OSError:
        return


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), sys.argv[2:]))

"""Threads for sync tools: one for each call in progress, reused while calls keep coming.

A ThreadPoolExecutor has a fixed size, and joins its threads at exit, where one stuck tool would hold up the process.
"""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

_IDLE_SECONDS = 2.0

_Outcome = tuple[Any, BaseException | None]
_Work = tuple[Callable[[], Any], contextvars.Context, asyncio.Future[_Outcome]]
_idle: list[SimpleQueue[_Work]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def without_blocking(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function: here if it is async, and otherwise in a thread."""
    return await (function(*arguments) if is_async(function) else in_thread(partial(function, *arguments)))


async def in_thread(function: Callable[[], Any]) -> Any:
    """Call `function` with this task's context variables. If cancelled, it runs on and its result is dropped."""
    done: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="streamflow-tool", daemon=True).start()
    inbox.put((function, contextvars.copy_context(), done))
    value, error = await done
    if error is not None:
        raise error
    return await value if inspect.isawaitable(value) else value  # a plain wrapper around an async function


def _serve(inbox: SimpleQueue[_Work]) -> None:
    while True:
        try:
            _perform(inbox, *inbox.get(timeout=_IDLE_SECONDS))
        except Empty:
            with suppress(ValueError):  # a caller has just taken this thread, so work is coming
                _idle.remove(inbox)
                return


def _perform(
    inbox: SimpleQueue[_Work], function: Callable[[], Any], context: contextvars.Context, done: asyncio.Future[_Outcome]
) -> None:
    outcome: _Outcome
    try:
        outcome = context.run(function), None
    except BaseException as error:
        outcome = None, error
    _idle.append(inbox)
    with suppress(RuntimeError):  # the loop closed while the function ran
        done.get_loop().call_soon_threadsafe(_deliver, done, outcome)


def _deliver(done: asyncio.Future[_Outcome], outcome: _Outcome) -> None:
    if not done.cancelled():
        done.set_result(outcome)

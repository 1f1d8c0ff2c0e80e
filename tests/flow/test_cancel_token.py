import asyncio
import gc
import signal
import threading
import weakref

import pytest

from streamflow.errors import AbortedError
from streamflow.flow import CancelToken
from tests.flow.clock import now, virtual
from tests.flow.parts import forever


def test_the_first_reason_is_kept_and_callbacks_run_once():
    token, calls = CancelToken(), []
    token.raise_if_cancelled()
    token.on_cancel(lambda: calls.append("before"))
    token.on_cancel(lambda: calls.append("removed"))()
    token.cancel("first")
    token.cancel("second")
    token.on_cancel(lambda: calls.append("after"))
    assert calls == ["before", "after"]
    with pytest.raises(AbortedError, match="first") as caught:
        token.raise_if_cancelled()
    assert caught.value.reason == token.reason == "first"


def test_a_failing_callback_is_logged_and_stops_no_other(caplog):
    token, calls = CancelToken(), []
    token.on_cancel(lambda: 1 / 0)
    token.on_cancel(lambda: calls.append(1))
    token.cancel()
    assert calls == [1]
    assert "ZeroDivisionError" in caplog.text


def test_cancellation_goes_down_and_never_up():
    parent, other = CancelToken(), CancelToken()
    parent.child().cancel()
    assert not parent.cancelled
    either = CancelToken.any(other, parent.child())
    parent.cancel("why")
    assert (either.reason, parent.child().reason, other.cancelled) == ("why", "why", False)


def test_a_parent_keeps_only_children_that_are_listened_to():
    parent, calls = CancelToken(), []
    child = parent.child()
    child.on_cancel(print)()
    forgotten = weakref.ref(child)
    del child
    parent.child().child().on_cancel(lambda: calls.append(1))
    gc.collect()
    assert forgotten() is None
    parent.cancel()
    assert calls == [1]


async def test_a_token_that_was_listened_to_is_freed_without_the_collector():
    token = CancelToken()
    with token.scope():
        forgotten = weakref.ref(token)
    del token
    assert forgotten() is None


@virtual
async def test_after_cancels_on_time():
    token = CancelToken.after(5)
    await token.wait()
    assert (now(), token.reason) == (5, "timed out after 5 s")


async def test_a_thread_can_cancel():
    token = CancelToken()
    thread = threading.Timer(0.01, token.cancel)
    with pytest.raises(AbortedError), token.scope():
        thread.start()
        await forever()
    thread.join()


async def test_a_signal_handler_can_cancel():
    token = CancelToken()
    previous = signal.signal(signal.SIGUSR1, lambda *_: token.cancel("signal"))
    try:
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGUSR1)
        await token.wait()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert token.reason == "signal"


@virtual
async def test_a_scope_takes_back_its_own_cancellation():
    outer = CancelToken.after(1)
    with pytest.raises(AbortedError), outer.scope(), outer.child().scope():
        await forever()
    assert not asyncio.current_task().cancelling()
    with pytest.raises(AbortedError), outer.scope():
        pytest.fail("a cancelled token lets nobody in")


@virtual
async def test_a_scope_never_interrupts_what_follows_it():
    token = CancelToken()
    with token.scope():
        token.cancel()
    await asyncio.sleep(1)
    assert now() == 1


@virtual
async def test_a_timeout_passes_through_a_scope():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            with CancelToken().scope():
                await forever()


@virtual
async def test_a_swallowed_interruption_still_aborts():
    with pytest.raises(AbortedError), CancelToken.after(1).scope(), pytest.raises(asyncio.CancelledError):
        await forever()

"""Waiting threads stay asleep, since thousands that woke to look for a cancellation could starve the interpreter."""

import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from inlaid.errors import EngineError, cancel_reason
from inlaid.host.waiting import wait_unless_cancelled

NUM_WAITERS = 20
NUM_CHECKS = 3


def test_a_waiter_wakes_only_for_its_future_or_its_own_cancellation():
    awaited = Future()
    cancelled = set()
    num_own_checks = Counter()
    checks = [threading.Semaphore(0) for _ in range(NUM_WAITERS)]

    def wait(index):
        own_thread = threading.current_thread()

        def reason():
            num_own_checks[index] += threading.current_thread() is own_thread
            checks[index].release()
            return "The client has gone." if index in cancelled else None

        cancel_reason.set(reason)
        wait_unless_cancelled(awaited)

    with ThreadPoolExecutor(NUM_WAITERS) as threads:
        waits = [threads.submit(wait, index) for index in range(NUM_WAITERS)]
        try:
            assert all(check.acquire(timeout=60) for check in checks for _ in range(NUM_CHECKS))
            cancelled.add(0)
            with pytest.raises(EngineError, match="has gone"):
                waits[0].result(timeout=60)
            assert not any(other.done() for other in waits[1:])
        finally:
            awaited.set_result(None)
        assert [other.result(timeout=60) for other in waits[1:]] == [None] * (NUM_WAITERS - 1)
    assert [num_own_checks[index] for index in range(1, NUM_WAITERS)] == [1] * (NUM_WAITERS - 1)


def test_a_cancellation_is_noticed_after_a_time_with_no_waiters():
    def wait_until_the_second_check(awaited):
        reasons = iter([None])
        cancel_reason.set(lambda: next(reasons, "The client has gone."))
        wait_unless_cancelled(awaited)

    for _ in range(2):
        awaited = Future()
        with ThreadPoolExecutor(1) as threads:
            try:
                with pytest.raises(EngineError, match="has gone"):
                    threads.submit(wait_until_the_second_check, awaited).result(timeout=60)
            finally:
                awaited.cancel()
        for thread in threading.enumerate():
            if thread.name == "inlaid-cancel-watcher":
                thread.join(60)
                assert not thread.is_alive()

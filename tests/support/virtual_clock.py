"""An event loop whose clock jumps to the next timer, so that minutes of waiting take no time."""

import asyncio
import functools
import selectors

_LONGEST_TEST_SECONDS = 100_000


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its time jumps when no socket is ready. Work for threads runs in place, so that it takes no time."""

    def __init__(self):
        self._now = 0.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if ready := super().select(0):
                    return ready
                assert timeout is not None and loop._now < _LONGEST_TEST_SECONDS, "the test waits for ever"
                loop._now += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self._now

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()

        def run():
            if not future.cancelled():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self.call_soon(run)
        return future


def on_virtual_clock(test):
    """Makes a plain test of a coroutine function. An error that the loop would only log fails it."""

    @functools.wraps(test)
    def run(*arguments, **keywords):
        unhandled = []
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.get_loop().set_exception_handler(lambda loop, context: unhandled.append(context))
            runner.run(test(*arguments, **keywords))
        assert not unhandled, unhandled

    return run

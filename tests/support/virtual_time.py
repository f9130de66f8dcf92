"""An event loop whose clock jumps to the next timer, and whose "processes" can be frozen."""

import asyncio
import contextvars
import functools
import selectors

_PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    """The tasks and callbacks that descend from `spawn`."""

    def __init__(self):
        self.is_alive, self.is_frozen = True, False
        self.tasks, self.held = {}, []

    def spawn(self, work):
        context = contextvars.copy_context()
        context.run(_PROCESS.set, self)
        return asyncio.create_task(work, context=context)

    def freeze(self):
        self.is_frozen = self.is_alive

    def thaw(self):
        self.is_frozen = False
        held, self.held = self.held, []
        for step in held:
            asyncio.get_running_loop().call_soon(step, context=contextvars.Context())

    def kill(self):
        """Its clean-up code still runs, but the network carries nothing for a dead process."""
        self.is_alive = False
        self.thaw()
        for task in list(self.tasks):
            task.cancel()


class _Clock(selectors.SelectSelector):
    now = 1.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = _Clock()
        self.errors = []
        super().__init__(self.clock)
        self.set_exception_handler(lambda _, error: self.errors.append(error))

    def time(self):
        return self.clock.now

    def create_task(self, coro, **options):
        task = super().create_task(coro, **options)
        if process := _owner(options.get("context")):
            process.tasks[task] = None
            task.add_done_callback(process.tasks.pop)
        return task

    def run_in_executor(self, executor, function, *args):
        """Without a thread, whose timing no seed could replay."""

        async def run():
            return function(*args)

        return self.create_task(run())

    def call_soon(self, callback, *args, context=None):
        return _gated(super().call_soon, callback, args, context)

    def call_at(self, when, callback, *args, context=None):
        return _gated(functools.partial(super().call_at, when), callback, args, context)


def stop_if_dead():
    """Keeps the clean-up code of a killed process from having any effect outside it."""
    if (process := _PROCESS.get()) and not process.is_alive:
        raise asyncio.CancelledError


def _owner(context):
    return _PROCESS.get() if context is None else context.get(_PROCESS)


def _gated(schedule, callback, args, context):
    process = _owner(context)
    if process is None:
        return schedule(callback, *args, context=context)
    context = context or contextvars.copy_context()

    def run(is_late=False):
        if process.is_frozen:
            process.held.append(functools.partial(run, True))
        elif not is_late:
            callback(*args)
        elif not handle.cancelled():
            context.run(callback, *args)

    handle = schedule(run, context=context)
    return handle


def run_virtually(work):
    with asyncio.Runner(loop_factory=_Loop) as runner:
        result = runner.run(work)
        assert not runner.get_loop().errors
        return result


def virtually(test):
    """Runs an async test on virtual time."""

    @functools.wraps(test)
    def run(*args, **options):
        run_virtually(test(*args, **options))

    return run

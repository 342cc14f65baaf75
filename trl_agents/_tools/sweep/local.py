"""Running a sweep's jobs in processes of this machine."""

import contextlib
import functools
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait

from trl_agents._base.processes import Process, kill_with_children, start
from trl_agents._run.machine import deferred_signals
from trl_agents._tools.sweep.jobs import RETRIES, Job, Outcome


class SweepStopped(KeyboardInterrupt):
    def __init__(self, signal: int) -> None:
        super().__init__("Stopped. The same command goes on from here.")
        self.signal = signal


def run_here(jobs: list[Job], at_once: int) -> Iterator[tuple[Job, Outcome]]:
    """Yields each job as it ends. A process for each, so that a crash takes no other with it."""
    waiting = [(job, 0) for job in jobs]
    running: dict[Connection, tuple[Process, Job, int]] = {}
    with deferred_signals() as signals:
        try:
            while (waiting or running) and not signals:
                while waiting and len(running) < at_once:
                    job, deaths = waiting.pop(0)
                    work = functools.partial(_work, job, warnings.showwarning)
                    process, ours = start(work, if_orphaned=signal.SIGTERM)  # it then saves
                    running[ours] = process, job, deaths
                answered = wait(list(running), timeout=0.2)
                for pipe in [pipe for pipe in running if pipe in answered]:
                    process, job, deaths = running.pop(pipe)
                    outcome = _answer(pipe)
                    process.join()
                    if outcome is None and deaths < RETRIES:
                        waiting.insert(0, (job, deaths + 1))
                    else:
                        yield job, outcome or f"Its process died, with status {process.exitcode}."
        finally:
            _stop({pipe: process for pipe, (process, *_) in running.items()}, signals)
    if signals:
        raise SweepStopped(signals[0])


def _stop(running: dict[Connection, Process], signals: list[int]) -> None:
    """Have each job save and stop. If we are signalled again meanwhile, kill them."""
    # Jobs may have had our signal too, and the same one twice would stop them without saving.
    other = signal.SIGINT if signal.SIGTERM in signals else signal.SIGTERM
    try:
        for pipe in running:
            with contextlib.suppress(OSError):  # it has ended
                pipe.send(other)
        for pipe, process in running.items():
            _answer(pipe)
            process.join()
    finally:
        for process in running.values():
            kill_with_children(process)


def _answer(pipe: Connection) -> Outcome | None:
    try:
        with pipe:
            outcome: Outcome | None = pipe.recv()
            return outcome
    except (EOFError, OSError):
        return None


def _work(job: Job, show_warning: Callable[..., None], pipe: Connection) -> None:
    def listen() -> None:
        """On Windows, any signal from another process would kill the job unsaved."""
        with contextlib.suppress(EOFError, OSError):
            signal.raise_signal(pipe.recv())

    warnings.showwarning = show_warning
    threading.Thread(target=listen, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        pipe.send(job.run())

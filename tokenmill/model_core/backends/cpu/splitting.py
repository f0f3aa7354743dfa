"""Learns how eagerly to split a decoding step among threads.

Microsecond operations are worth splitting when the cores share a cache, and no operation is worth a thread that has
no core. In a virtual machine both change by the minute.
"""

from typing import NamedTuple

from tokenmill.model_core.backends.cpu.jobs import LEAST_OVERHEAD

_TRIAL_EVERY = 23  # prime, so that trials do not always fall on the same part of a reply
_CROWDED_BELOW = 0.7  # of the threads' time is spent on a core
_WORTH_A_CHANGE = 1.03


class Split(NamedTuple):
    threads: int
    overhead: int  # the nanoseconds that a thread is taken to add to an operation


class Splitting:
    """For batches of about one size. Now and then a run tries the rival, which takes over if it proves faster."""

    def __init__(self, threads: int) -> None:
        self._eager = Split(threads, LEAST_OVERHEAD)
        self._sparing = Split(threads, 16 * LEAST_OVERHEAD)
        self._crowded = Split(max(threads // 2, 1), LEAST_OVERHEAD)
        self._usual, self._rival = self._eager, self._sparing
        self._runs = 0
        self._seconds = 0.0  # of the usual split's latest runs, for each position
        self._rival_speed = 1.0
        self._time_on_core = 1.0

    def choose(self) -> Split:
        return self._rival if self._runs == _TRIAL_EVERY else self._usual

    def record(self, seconds: float, busy_cores: float) -> None:
        """The time for each position in the run that was chosen last, and how many cores the process had meanwhile."""
        if self._runs < _TRIAL_EVERY:
            self._runs += 1
            self._seconds += (seconds - self._seconds) / min(self._runs, 4)
            if self._usual is self._eager:
                self._time_on_core += (busy_cores / self._eager.threads - self._time_on_core) / 8
                self._rival = self._crowded if self._time_on_core < _CROWDED_BELOW else self._sparing
            return
        self._runs = 0
        # One run that was descheduled must not decide.
        self._rival_speed += (min(max(self._seconds / seconds, 0.75), 1.25) - self._rival_speed) / 3
        if self._rival_speed > _WORTH_A_CHANGE:
            self._usual, self._rival, self._rival_speed = self._rival, self._usual, 1 / self._rival_speed

"""Learns whether microsecond operations are worth splitting among threads.

They are when the cores share a cache and are otherwise idle. In a virtual machine both change by the minute.
"""

from collections import defaultdict

from tokenmill.model_core.backends.cpu.jobs import LEAST_OVERHEAD

# The nanoseconds that a thread is taken to add to an operation.
_EAGER, _SPARING = LEAST_OVERHEAD, 16 * LEAST_OVERHEAD
_TRY_THE_OTHER_EVERY = 24


class Splitting:
    def __init__(self) -> None:
        self._runs = 0
        # By the magnitude of the batch: seconds for a step, for each sequence in it.
        self._seconds: defaultdict[int, dict[int, float]] = defaultdict(lambda: {_EAGER: 0.0, _SPARING: 0.0})

    def choose(self, sequences: int) -> int:
        self._runs += 1
        seconds, exploring = self._seconds[sequences.bit_length()], self._runs % _TRY_THE_OTHER_EVERY == 0
        return _SPARING if (seconds[_SPARING] < seconds[_EAGER]) != exploring else _EAGER

    def record(self, sequences: int, overhead: int, step_seconds: float) -> None:
        seconds, latest = self._seconds[sequences.bit_length()], step_seconds / sequences
        known = seconds[overhead] or latest
        # One run that was descheduled must not decide.
        seconds[overhead] = 0.75 * known + 0.25 * min(latest, 1.5 * known)

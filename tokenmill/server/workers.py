"""Threads for work that would stall every stream: tokenizing long texts, compiling schemas, classifying."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenmill.model_core.errors import OverloadedError

Result = TypeVar("Result")
_MOST_PENDING_BYTES = 128 << 20
_LARGE_BODY_BYTES = 256 << 10


class Workers:
    def __init__(self, most_pending: int) -> None:
        # A large body takes seconds to tokenize, so those go one at a time, in a lane where no small one waits.
        self._small, self._large = (ThreadPoolExecutor(count, "tokenmill-worker") for count in (4, 1))
        self._most_pending = most_pending
        self._pending = self._pending_bytes = 0

    async def run(self, work: Callable[[], Result], body_size: int) -> Result:
        if self._pending >= self._most_pending or self._pending_bytes >= _MOST_PENDING_BYTES:
            raise OverloadedError(f"the queue is full ({self._pending} requests are being read); try again shortly")
        self._pending += 1
        self._pending_bytes += body_size
        try:
            pool = self._large if body_size > _LARGE_BODY_BYTES else self._small
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        finally:
            self._pending -= 1
            self._pending_bytes -= body_size

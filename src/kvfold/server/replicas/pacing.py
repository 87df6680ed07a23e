"""Keeps a replica from running far ahead of a client that reads slowly.

Ray takes whatever a stream yields, read or not. So the front reports how far it has read, and the replica waits for it.
"""

import asyncio

MAX_UNREAD = 4096  # events
REPORT_EVERY = MAX_UNREAD // 4  # so most replies need no report, and a lost one is made good by the next


class Backpressure:
    """The replica's side of one stream."""

    def __init__(self) -> None:
        self._sent = self._read = 0
        self._reported = asyncio.Event()

    def report(self, read: int) -> None:
        self._read = max(self._read, read)
        self._reported.set()

    async def sent(self, count: int) -> None:
        """Count more events, and return once there is room for the next."""
        self._sent += count
        while self._sent - self._read >= MAX_UNREAD:
            self._reported.clear()
            await self._reported.wait()

"""Downloading a model for a client."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kvfold.errors import KvfoldError
from kvfold.models.files.fetching import fetch, hub_name
from kvfold.models.files.installed import check_runs
from kvfold.server.catalog import Catalog, without_paths
from kvfold.server.errors import ApiError, Failure
from kvfold.server.service import Pulled

REPORT_SECONDS = 0.25
_DOWNLOADS = ThreadPoolExecutor(2, "kvfold-pull")  # the loop's own threads parse every request


async def pull(name: str, catalog: Catalog, serves_all: bool) -> AsyncGenerator[Pulled | Failure]:
    """A model that is served already needs nothing. Closing the generator stops the download."""
    with suppress(ApiError):
        if (await catalog.card(await catalog.find(name))).problem is None:
            return
    if not serves_all:
        yield Failure("this server has only the models that it was started with: see --all", 403, code="pull_is_off")
        return
    latest: dict[int, Pulled] = {}  # for each set of files, by its size
    stopped = False

    def report(stage: str, done: int, total: int) -> None:
        if stopped:
            raise KvfoldError("the client has left")
        latest[total] = Pulled(done, total)

    def download() -> Failure | None:
        try:
            check_runs(fetch(hub_name(name), None, report))
        except (KvfoldError, OSError) as error:
            return Failure(without_paths(error), code="pull_failed")
        return None

    work = asyncio.wrap_future(_DOWNLOADS.submit(download))
    try:
        while latest or not work.done():
            await asyncio.wait([work], timeout=REPORT_SECONDS)
            for total in list(latest):
                yield latest.pop(total)
        if failure := work.result():
            yield failure
    finally:
        stopped = True
        work.cancel()

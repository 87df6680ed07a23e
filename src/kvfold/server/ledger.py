"""The log and the counts of requests."""

import time
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvfold.server.apis import ALL_ROUTES
from kvfold.server.errors import OUTCOME, Outcome, logger, route_of
from kvfold.server.metrics import Metrics


@dataclass(frozen=True)
class Ledger:
    """Middleware that records every generation request, and every other that is refused, whoever refused it."""

    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, route, outcome = time.monotonic(), route_of(scope), Outcome()

        async def watch(message: Message) -> None:
            outcome.status = outcome.status or message.get("status", 0)
            await send(message)

        await self.app({**scope, OUTCOME: outcome}, receive, watch)
        generates = route in ALL_ROUTES and scope["method"] == "POST"
        if generates or 400 <= outcome.status < 500:
            seconds = time.monotonic() - started
            self.metrics.record(route if route in ALL_ROUTES else "other", outcome, seconds)
            asked = route if generates else f"{scope['method']:.16} {route[:200]!a}"  # a path is the client's text
            if outcome.status == 200:
                tokens = "%d prompt tokens (%d cached), %d new"
                logger.info(f"%s 200 in %.2f s: {tokens}, by %a", asked, seconds, *outcome.tokens, outcome.model)
            else:
                logger.info("%s %d in %.2f s: %s", asked, outcome.status, seconds, outcome.error)
        return None

"""The routes in this process, with no socket."""

import asyncio
import json

import httpx

from kvfold.chat.events import Assembler, Piece
from kvfold.server.app import create_app
from kvfold.server.options import ServerOptions
from kvfold.server.service import Accepted, Delta, ModelCard, Status

HELLO = [{"role": "user", "content": "Hello"}]
CHAT_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages")


def deltas(*pieces, ending="stop", scores=()):
    """A reply with a token for each (kind, text), and one that ends it."""
    assembler = Assembler()
    made = [Delta(0, [*assembler.add([Piece(*piece)])], [*scores], 1) for piece in pieces]
    return [*made, Delta(0, [*assembler.finish(ending)], [], 1)]


class Script:
    """A service that gives every job the same events."""

    def __init__(self, *events):
        self._events = events or deltas(("content", "a"))

    async def generate(self, job):
        yield [Accepted("model", 1)]
        for event in () if job.count_only else self._events:
            yield [event]

    async def status(self):
        return [Status("0", [], [], {})]

    async def models(self):
        return [await self.model("model")]

    async def model(self, name):
        return ModelCard(name="model")


class Front:
    """`address` is the one of the server's own that the client connects to."""

    def __init__(self, service, address="127.0.0.1", **options):
        self._app, self._address = create_app(service, ServerOptions(**options)), address

    def client(self):
        return httpx.AsyncClient(transport=httpx.ASGITransport(self._app), base_url=f"http://{self._address}")

    def send(self, method, path, **request):
        async def run():
            async with self.client() as client:
                return await client.request(method, path, **request)

        return asyncio.run(run())

    def ask(self, path, messages=HELLO, **fields):
        """The reply, or a stream's list of events. The body has every API's field for the conversation."""
        body = {"messages": messages, "input": messages} | ({"prompt": "a"} if path == "/v1/completions" else {})
        text = self.send("POST", path, content=json.dumps(body | fields)).text
        if not fields.get("stream"):
            return strict_json(text)
        return [strict_json(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)

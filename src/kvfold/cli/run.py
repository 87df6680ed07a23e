"""`kvfold run`."""

import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kvfold.chat.request import Chat
from kvfold.cli.documents import read_documents
from kvfold.cli.fit import check_before_loading, with_shares
from kvfold.cli.options import LlmOptions, Thinking
from kvfold.cli.reply import Files, SamplingOptions, System, closing_line, show, start_reply, why_no_answer
from kvfold.cli.start import head_start
from kvfold.cli.terminal import note, progress_bars
from kvfold.conversation.document import opening, question
from kvfold.conversation.text import STDIN, read_text
from kvfold.errors import KvfoldError
from kvfold.formats.catalog import PAGE

if TYPE_CHECKING:
    from kvfold.engine import LLM

_DAYS, _START = 32, 2000  # how far back, and by how many characters, a prompt is looked for under another date


def run(
    options: LlmOptions,
    sampling: SamplingOptions,
    thinking: Thinking,
    prompt: Annotated[str | None, Argument(help="What to ask.", show_default="standard input")] = None,
    files: Files = None,
    system: System = None,
    raw: Annotated[
        bool, Option("--raw", metavar="", help="Use no chat template: continue the documents and the prompt.")
    ] = False,
) -> None:
    """Answer one prompt, and stream the reply to standard output."""
    if raw and system is not None:
        raise KvfoldError("--system needs the chat template, which --raw turns off")
    if raw and thinking != Thinking():
        raise KvfoldError("the flags for thinking need the chat template, which --raw turns off")
    documents = read_documents(files or ())
    has_images = any(each.image for each in documents)
    if raw and has_images:
        raise KvfoldError("an image needs the chat template, which --raw turns off")
    if prompt is None:
        prompt = "" if sys.stdin.isatty() or "-" in (files or ()) else read_text(STDIN, may_be_empty=True)
    if not (documents or prompt if raw else prompt.strip()):
        raise KvfoldError(
            'there is no prompt: give it as an argument, as in `kvfold run "Hello"`, or on standard input'
        )

    with head_start(options) as load, ExitStack() as stack:
        sampling.check()
        check_before_loading(documents, options)
        llm = stack.enter_context(load(stack.enter_context(progress_bars())))
        if llm.tokenizer is None:
            raise KvfoldError(f"{options.model} has no tokenizer, so it cannot read text")
        with with_shares(documents, llm.tokenizer):
            if raw:
                stream = llm.stream("".join(each.text for each in documents) + prompt, **sampling.arguments())
            else:
                chat = Chat(messages=[*opening(system), question(documents, prompt)], **asdict(thinking))
                stream = start_reply(llm, chat, sampling)
                if documents and not has_images and (day := _earlier_day(llm, chat)):
                    note(f"[the model's prompt holds the date, so what was cached on {day:%Y-%m-%d} is read again]")
        reply = show(stream, [], markdown=not raw)
        note(closing_line(reply, llm))
        if not raw and (reason := why_no_answer(reply, llm, sampling)):
            raise KvfoldError(reason)


def _earlier_day(llm: "LLM", chat: Chat) -> datetime | None:
    """A recent day on which the start of this prompt was stored, if it has not been today."""
    *before, last = chat.messages
    start = [*before, {**last, "content": last["content"][:_START]}]
    today, empty = datetime.now(), [*before, {**last, "content": ""}]
    shared = len(llm.engine.chats.encode(replace(chat, messages=empty)))  # with every other prompt of its day
    for day in (today - timedelta(days) for days in range(_DAYS)):
        ids = llm.engine.chats.encode(replace(chat, messages=start, now=day))[:-PAGE]  # without the question
        if len(ids) < shared + PAGE:
            break
        if llm.engine.has_stored(ids):
            return None if day == today else day
    return None

"""`kvfold chat`."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from kvfold.cli.choose import choose_model
from kvfold.cli.documents import read_documents
from kvfold.cli.fit import check_before_loading
from kvfold.cli.flags import with_flags
from kvfold.cli.options import LlmOptions, Thinking
from kvfold.cli.reply import Files, SamplingOptions, System
from kvfold.cli.session import COMMANDS, WITH_PATHS, Session
from kvfold.cli.start import head_start
from kvfold.cli.terminal import note, progress_bars
from kvfold.conversation.saved import MODEL_OPTIONS, load_chat
from kvfold.conversation.text import STDIN, read_text
from kvfold.conversation.turns import Conversation
from kvfold.errors import KvfoldError

_KEYS = {
    "Tab": "complete a command or a path",
    "Alt-Enter": "start a new line; a paste of many lines is one message",
    "Up": "bring back an earlier message",
    "Ctrl-C": "stop a reply, or clear what you have typed",
}


def chat(
    context: Context,
    options: LlmOptions,
    sampling: SamplingOptions,
    thinking: Thinking,
    files: Files = None,
    system: System = None,
    resume: Annotated[Path | None, Option(metavar="FILE", help="Go on with a chat that /save wrote.")] = None,
) -> None:
    """Talk with a model. Without --model, it offers those on this machine. /help lists the commands."""
    if "-" in (files or ()) or resume == STDIN:
        flag = "--resume" if resume == STDIN else "--file"
        raise KvfoldError(f"chat reads your messages from standard input, so {flag} cannot be -")
    conversation = Conversation()
    saved: dict[str, Any] = {}
    if resume is not None:
        conversation, saved = load_chat(resume)
        options = _resumed_options(options, saved, context)
    if system is not None:
        conversation.system = system
    conversation.attach(conversation.missing(read_documents(files or ())))
    with ExitStack() as stack:
        read, script = None, ""
        if sys.stdin.isatty():
            from kvfold.cli.keyboard import CommandCompleter, keyboard

            read = stack.enter_context(keyboard(CommandCompleter(COMMANDS, WITH_PATHS)))
            if "model" not in saved and not _is_given("model", context):
                if (chosen := choose_model(read)) is None:
                    return
                options = replace(options, model=chosen)
        else:
            script = read_text(STDIN, may_be_empty=True)

        load = stack.enter_context(head_start(options))
        sampling.check()
        check_before_loading([document for _, document in conversation.documents], options)
        progress = stack.enter_context(progress_bars())
        llm = stack.enter_context(load(progress))
        think = saved.get("effort", saved.get("think")) if thinking.think is None else thinking.think
        budget = saved.get("thinking_budget") if thinking.thinking_budget is None else thinking.thinking_budget
        session = Session(
            llm, options, sampling, conversation, think=think, thinking_budget=budget, path=resume, read=read
        )
        if read is not None:
            session.greet()
            _converse(session, read, progress)
            return
        for line in filter(None, map(str.strip, script.split("\n"))):
            if line == "/exit":
                return
            session.take(line)


def _resumed_options(options: LlmOptions, saved: dict[str, Any], context: Context) -> LlmOptions:
    """A flag wins over the file. Another model takes only where pages may go, since its formats are its own."""
    if not options.no_kv_dir and options.kv_dir is None:
        private = saved.get("no_kv_dir", False)
        folder = Path(saved["kv_dir"]) if "kv_dir" in saved and not private else None
        options = replace(options, no_kv_dir=private, kv_dir=folder)
    saved = {name: saved[name] for name in MODEL_OPTIONS if name in saved}
    given = {name for name in saved if _is_given(name, context)}
    if "model" in given and saved["model"] not in (options.model, os.path.abspath(os.path.expanduser(options.model))):
        return options
    return replace(options, **{name: value for name, value in saved.items() if name not in given})


def _is_given(option: str, context: Context) -> bool:
    return (source := context.get_parameter_source(option)) is not None and source.name != "DEFAULT"


def _converse(session: Session, read: Callable[[str], str | None], progress: Callable[[str, int, int], None]) -> None:
    """No error ends the chat, and a message that got no reply comes back to be edited."""
    draft = ""
    while (typed := read(draft)) is not None and (text := typed.strip()) != "/exit":
        draft, turns = "", len(session.conversation.turns)
        try:
            if text.startswith("/") and text[1:].isalpha() and text not in COMMANDS:
                note(f"There is no {text}. The commands are {', '.join(COMMANDS)}.")
            elif text in ("/help", "/?"):
                for name, description in (COMMANDS | _KEYS).items():
                    note(f"  {name + ' PATH' * (name in WITH_PATHS):<12}{description}")
            elif text:
                session.take(typed.strip("\n") if "\n" in text else text)  # pasted code keeps its first indent
        except (KeyboardInterrupt, Exception) as error:
            progress("prefill", 0, 0)  # takes down the bar of a prompt that was cut short
            cause = with_flags(error) if isinstance(error, KvfoldError | OSError) else repr(error)
            note("[stopped]" if isinstance(error, KeyboardInterrupt) else f"error: {cause}")
            if len(session.conversation.turns) == turns:
                draft = typed
                note("[edit it, or clear it with Ctrl-C]")

"""`handrail export` and `handrail import`: conversations as files, in OpenAI's chat form."""

import json as jsonlib
import os
import re
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from handrail import HandrailError, Media, Message, Principal, Runtime
from handrail.cli.common import (
    JsonOption,
    RuntimeArgument,
    default_principal,
    echo,
    json_text,
    load_runtime,
    note,
    print_json,
    run_in,
    text_option,
)
from handrail.cli.narration import counted
from handrail.runtime.transcripts import read_transcript

MAX_FILE_BYTES = 256 * 2**20

_NEXT_VALUE = re.compile(r"[^\s\ufeff]")


def export(
    runtime: RuntimeArgument,
    thread: Annotated[str, typer.Argument(metavar="THREAD", help="The thread's id, from `handrail threads`.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a new file that only you can read.")
    ] = None,
) -> None:
    """Print a thread as JSON that `handrail import` reads.

    It holds the messages in OpenAI's chat form, the holders and the principal. State, ceilings, budgets, packets
    and waits are not in it.
    """

    async def read(runtime: Runtime) -> dict[str, Any]:
        info = await runtime.thread(thread)
        if info.moved_to:
            note(f"Note: this conversation went on in thread {info.moved_to}, which is not included.")
        messages = [_in_chat_form(message) for message in await runtime.messages(thread) if message.kind != "note"]
        holders = await runtime.holders(thread)
        return {"thread": thread, "principal": info.principal, "holder": holders, "messages": messages}

    exported = run_in(runtime, read)
    if output is None or output == Path("-"):
        return print_json(exported)
    with open(output, "x", encoding="ascii", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        print(json_text(exported), file=file)
    return None


def _in_chat_form(message: Message) -> dict[str, Any]:
    written: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.media:
        written["content"] = [{"type": "text", "text": message.content}, *map(_as_part, message.media)]
    if message.role == "tool":
        written["tool_call_id"] = message.call_id
        if message.error:
            written["is_error"] = True
    elif message.agent:
        written["name"] = message.agent
    for call in message.calls:
        function = {"name": call.name, "arguments": call.arguments}
        written.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return written


def _as_part(media: Media) -> dict[str, Any]:
    url = media.url or f"data:{media.media_type};base64,{b64encode(media.data or b'').decode()}"
    if media.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": media.name, "file_url" if media.url else "file_data": url}}


class _Conversation(msgspec.Struct):
    messages: list[Any]
    holder: str | list[str] | None = None
    principal: str | Principal | None = None


@dataclass(frozen=True, slots=True)
class _Import:
    place: str
    messages: list[Any]
    holder: list[str]
    principal: Principal


def import_(
    runtime: RuntimeArgument,
    file: Annotated[typer.FileBinaryRead, typer.Argument(metavar="FILE", help="JSON or JSONL; - is standard input.")],
    holder: Annotated[
        str | None,
        text_option(
            "AGENTS",
            "An entry agent, or a path from one such as triage,billing.  [default: the file's, or the only entry]",
        ),
    ] = None,
    principal: Annotated[
        str | None, text_option("SUBJECT", "Whose threads they are.  [default: the file's, or local]")
    ] = None,
    tenant: Annotated[
        str | None, text_option("NAME", "The principal's tenant.  [default: the file's, or default]")
    ] = None,
    thread: Annotated[
        str | None, typer.Option(metavar="ID", help="The id to give a single conversation.  [default: a new one]")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Take over conversations from a file.

    A conversation is what `handrail export` writes, any object with "messages", or a bare list of messages in
    OpenAI's chat or Responses form. A file may hold many, one to a line. If any is refused, none is imported.
    It prints the new threads' ids, in the file's order.
    """
    loaded, imports = load_runtime(runtime), list[_Import]()
    name = getattr(file, "name", "<stdin>")
    for place, value in _conversations(file.read(MAX_FILE_BYTES + 1), name):
        try:
            found = _conversation(value)
            path, who = _holder(loaded, holder or found.holder), _principal(loaded, found.principal, principal, tenant)
        except HandrailError as error:
            raise _refused(place, error.message, error) from None
        imports.append(_Import(place, found.messages, path, who))
    if not imports:
        raise _refused(name, "it holds no conversation")
    if thread is not None and len(imports) > 1:
        raise _refused(name, f"--thread names one conversation, and it holds {len(imports):,}")
    ids = run_in(loaded, lambda runtime: _import_all(runtime, imports, thread), creates=True)
    if json:
        print_json(ids)
    else:
        echo("\n".join(ids))
        note(f"Imported {counted(len(ids), 'conversation')}.")


async def _import_all(runtime: Runtime, imports: list[_Import], thread: str | None) -> list[str]:
    ids: list[str] = []
    try:
        for each in imports:
            ids += [
                await runtime.import_thread(each.messages, holder=each.holder, principal=each.principal, thread=thread)
            ]
    except BaseException as error:
        try:
            while ids:
                await runtime.delete(ids[-1])
                ids.pop()
        finally:
            if ids:
                note(f"These threads were imported, and could not be removed again: {' '.join(ids)}")
        if isinstance(error, HandrailError):
            raise _refused(each.place, error.message, error) from None
        raise
    return ids


def _conversations(data: bytes, name: str) -> Iterator[tuple[str, Any]]:
    """Each conversation in a file, with where it is. JSON is read as JSONL that has one long line."""
    if len(data) > MAX_FILE_BYTES:
        raise _refused(name, f"it is larger than {MAX_FILE_BYTES // 2**20} MiB; split it")
    try:
        text = data.decode(jsonlib.detect_encoding(data))
    except UnicodeDecodeError:
        raise _refused(name, "it is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    decoder, line, start, end = jsonlib.JSONDecoder(), 1, 0, 0
    while found := _NEXT_VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except jsonlib.JSONDecodeError as error:
            cause = f"it is not JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise _refused(name, cause) from None
        except RecursionError, ValueError:
            raise _refused(f"{name}, line {line}", "it is nested too deeply, or holds too long a number") from None
        if value and isinstance(value, list) and isinstance(value[0], dict) and "messages" in value[0]:
            yield from ((f"{name}, line {line}, conversation {n}", each) for n, each in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value


def _conversation(value: Any) -> _Conversation:
    try:
        found = _Conversation(value) if isinstance(value, list) else msgspec.convert(value, _Conversation)
    except msgspec.ValidationError as error:
        expected = 'a conversation is a list of messages, or an object with "messages"'
        raise HandrailError("INVALID_INPUT", f"{error}; {expected}") from None
    read_transcript(found.messages, "")
    return found


def _holder(runtime: Runtime, given: str | list[str] | None) -> list[str]:
    if given:
        return [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    if len(entries := runtime.graph.entries) > 1:
        raise HandrailError("INVALID_INPUT", f"say who holds it with --holder: one of {', '.join(entries)}")
    return list(entries)


def _principal(runtime: Runtime, own: str | Principal | None, subject: str | None, tenant: str | None) -> Principal:
    base = Principal.of(own or subject or default_principal(runtime))
    return Principal(subject or base.subject, tenant or base.tenant)


def _refused(place: str, cause: str, error: HandrailError | None = None) -> HandrailError:
    return HandrailError(error.code if error else "INVALID_INPUT", f"nothing was imported from {place}: {cause}")

"""`tokenmill generate`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from tokenmill.cli._options import Precision, Threads
from tokenmill.model_core.backends import Device
from tokenmill.model_core.errors import InputError

Writer = Callable[[dict[str, Any]], Iterator[str]]
# A terminal would obey these, rather than show them.
_CONTROL_CODES = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})


def command(
    model: Annotated[
        str | None,
        typer.Argument(help="A checkpoint, run or Hugging Face id; with --url, a served name. Default: bundled."),
    ] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="Default: ask, or read standard input.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Answer as an assistant, rather than continue.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message; implies --chat.")] = None,
    url: Annotated[str | None, typer.Option(help="Stream from this server, rather than load a model.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="TOKENMILL_API_KEY", help="For --url.")] = None,
    max_tokens: Annotated[int, typer.Option(help="May exceed the context: the window slides.")] = 512,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(help="0 keeps every token.")] = 0,
    top_p: float = 0.95,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the reply at this text; repeatable.")] = None,
    precision: Precision | None = None,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Write text with a local model or a server, as it is made."""
    if url and (precision or threads or device != "auto"):
        raise InputError("--precision, --device and --threads are the server's to choose when --url is given")
    write = _remote(url, api_key, model) if url else _local(model, precision=precision, device=device, threads=threads)
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    options = {**sampling, "stop": stop or [], "context_overflow": "slide"}
    history = [{"role": "system", "content": system}] if system else []

    def answer(text: str) -> None:
        if chat or system:
            asked = [*history, {"role": "user", "content": text}]
            history[:] = [*asked, {"role": "assistant", "content": _show("", write(options | {"messages": asked}))}]
        else:
            _show(text, write(options | {"prompt": text}))

    if prompt is not None:
        answer(prompt)
    elif sys.stdin.isatty():
        _converse(answer)
    else:
        answer(_piped_prompt())


def _local(source: str | None, **settings: Any) -> Writer:
    from tokenmill.api import load

    model = load(source or "bundled", **settings)
    return lambda body: (chunk.text for chunk in (model.stream_chat if "messages" in body else model.stream)(**body))


def _remote(url: str, api_key: str | None, name: str | None) -> Writer:
    from tokenmill.cli._remote import stream_reply

    return lambda body: stream_reply(url, api_key, body | {"model": name})


def _piped_prompt() -> str:
    try:
        # The line end that `echo` and editors add would make the model start a new line instead of going on.
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeError as error:
        raise InputError(f"standard input is not UTF-8: {error}") from None


def _show(opening: str, pieces: Iterator[str]) -> str:
    shown: list[str] = []
    try:
        for piece in pieces:
            visible = piece.translate(_CONTROL_CODES) if sys.stdout.isatty() else piece
            print("" if shown else opening, visible, sep="", end="", flush=True)
            shown.append(piece)
    finally:
        if shown:
            print()
    return "".join(shown)


def _converse(answer: Callable[[str], None]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    print("Type a prompt. Ctrl-C stops a reply; Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            text = input("> ")
            try:
                answer(text)
            except KeyboardInterrupt:
                continue
            except InputError as error:
                print(f"error: {error}", file=sys.stderr)
    print()

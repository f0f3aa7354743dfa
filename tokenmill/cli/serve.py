"""`tokenmill serve`."""

import logging
from typing import Annotated, Any

import typer

from tokenmill.cli._options import Precision
from tokenmill.model_core.backends import Device


def _option(name: str, description: str, *flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, envvar=f"TOKENMILL_{name}", help=description, **settings)


def command(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            envvar="TOKENMILL_MODELS",
            metavar="[MODEL]...",
            help="Checkpoint or run folders, or Hugging Face ids, each as [NAME=]SOURCE[@PRECISION]. Default: bundled.",
        ),
    ] = None,
    host: Annotated[str, _option("HOST", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("PORT", "0 takes any free port.", min=0, max=65535)] = 8000,
    precision: Annotated[Precision | None, _option("PRECISION", "Default: what the checkpoint computes.")] = None,
    device: Annotated[Device, _option("DEVICE", "auto takes a CUDA GPU where there is one.")] = "auto",
    threads: Annotated[int | None, _option("THREADS", "CPU threads. Default: the cores on offer.", min=1)] = None,
    watch: Annotated[bool, _option("WATCH", "Follow a run's newest checkpoint as it trains.", "--watch")] = False,
    api_key: Annotated[str | None, _option("API_KEY", "Require this bearer token.")] = None,
    cors_origin: Annotated[
        list[str] | None, _option("CORS_ORIGIN", "Let this origin's pages call; repeatable.")
    ] = None,
    max_running: Annotated[int, _option("MAX_RUNNING", "Sequences in one batch.", min=1, max=1024)] = 256,
    max_waiting: Annotated[int, _option("MAX_WAITING", "Sequences in the queue; more get 429.", min=1)] = 1024,
    kv_memory: Annotated[
        str | None, _option("KV_MEMORY", "Each model's KV pool, such as 512MB or 2GiB.", metavar="SIZE")
    ] = None,
    speculate: Annotated[bool, _option("SPECULATE", "Draft tokens from the prompt; replies are the same.")] = True,
    drain_seconds: Annotated[
        float, _option("DRAIN_SECONDS", "Time for open requests after SIGTERM.", min=0, max=86400)
    ] = 25,
    log_requests: Annotated[
        bool, _option("LOG_REQUESTS", "Log sizes and times, never text.", "--log-requests")
    ] = False,
) -> None:
    """Serve an OpenAI-compatible API and a playground."""
    from tokenmill.model_core.backends.protocol import BackendOptions
    from tokenmill.model_core.sizes import parse_size
    from tokenmill.server.process import serve
    from tokenmill.server.settings import ServerSettings

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    settings = ServerSettings(
        models=tuple(models or ServerSettings.models),
        backend=BackendOptions(precision, threads, max_running, parse_size(kv_memory, "--kv-memory"), speculate),
        device=device,
        watch=watch,
        api_key=api_key or None,
        cors_origins=tuple(origin.rstrip("/") for origin in cors_origin or ()),
        max_waiting=max_waiting,
        drain_seconds=drain_seconds,
        log_requests=log_requests,
    )
    serve(settings, host, port)

"""A whole run: start or resume it, keep its records, and stop it cleanly on Ctrl-C."""

import math
import os
import platform
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from difflib import get_close_matches
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from pydantic import ValidationError

from tokenmill.model_core.checkpoint import Checkpoint, read_json
from tokenmill.model_core.errors import CheckpointError, InputError, TokenmillError
from tokenmill.model_core.folders import set_aside
from tokenmill.model_core.window_config import ClassifierConfig
from tokenmill.training import records
from tokenmill.training.hardware import Hardware, open_hardware
from tokenmill.training.loop import STATE_FILE, DivergedError, Loop, State
from tokenmill.training.preparation import Prepared, prepare
from tokenmill.training.recipe import Recipe
from tokenmill.training.records import Record
from tokenmill.training.sources import absolute
from tokenmill.training.stepper import Stepper
from tokenmill.training.weights import build_model, read_optimizer_file

__all__ = ["DivergedError", "train"]

_CHANGEABLE = ("data.sources", "train.steps", "train.seconds", "train.compile", "train.precision", "evaluation.")


def train(
    files: Sequence[str | Path],
    out: str | Path,
    recipe: Recipe | None = None,
    *,
    resume: bool = False,
    device: str = "auto",
    threads: int | None = None,
    pause_at: int | None = None,
    on_record: Callable[[Record], None] | None = None,
) -> Record:
    """Train into the folder `out`, and return what its `run.json` then holds.

    `resume` continues the run in `out`, or starts it if there is none. `on_record` is told `run.json` as a "start"
    event, then each line of `metrics.jsonl`. Ctrl-C and SIGTERM save the run, then raise KeyboardInterrupt.
    """
    out, recipe, tell = Path(out), _anchored(recipe or Recipe(), files), on_record or (lambda _: None)
    with open_hardware(device, threads) as hardware, _explained():
        leads = hardware.rank == 0
        earlier, last = _find_earlier(out, resume)
        if resume and not (earlier or recipe.data.sources):
            raise _no_run(out)
        prepared = prepare(_continued(recipe, earlier) if earlier else recipe, last.files if last else None, earlier)
        stepper = Stepper(build_model(prepared, last), prepared.recipe, hardware)  # DDP waits here for every process
        state = _restore(last, stepper) if last else State()
        run = _describe(prepared, stepper, hardware)
        loop = Loop(prepared, stepper, hardware, out, state, tell)
        with records.sole_writer(out) if leads else nullcontext(), _deferred_signals(loop):
            if leads:
                _find_earlier(out, resume)  # another run may have come and gone during the preparation
                records.write_json(out / records.RUN, run)
                records.rewind_metrics(out, state.step if last else -1)
                tell({"event": "start", "step": state.step, **run})
            reason = "diverged"
            try:
                reason = loop.run(pause_at)
            except DivergedError:
                if prepared.recipe.schedule.kind != "range":
                    _finish(out, run, state, reason, leads)
                    raise
            _finish(out, run, state, reason, leads)
        if reason == "interrupted":
            raise KeyboardInterrupt
        return run


def _anchored(recipe: Recipe, files: Sequence[str | Path]) -> Recipe:
    """With absolute paths, so that the run resumes from any working directory."""
    overrides: dict[str, object] = {}
    if sources := files or recipe.data.sources:
        overrides["data.sources"] = [absolute(name) for name in sources]
    if recipe.model.base and Path(recipe.model.base).exists():
        overrides["model.base"] = absolute(recipe.model.base)
    return recipe.with_overrides(overrides)


def _find_earlier(out: Path, resume: bool) -> tuple[Record | None, Checkpoint | None]:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out names a folder")
    if not (out / records.RUN).exists():
        if out.exists() and any(not entry.name.startswith(".") for entry in out.iterdir()):
            raise _no_run(out) if resume else InputError(f"{out} is not empty and is not a run; choose another --out")
        return None, None
    earlier, has_best = records.read_run(out), (out / "best").exists()
    last = Checkpoint(out / "last") if (out / "last").exists() or set_aside(out / "last").exists() else None
    if not resume:
        if last and last.step == 0 and not has_best:  # it failed or was stopped before it had anything to lose
            return None, None
        raise InputError(f"{out} already holds a run: continue it with --resume, or choose another --out")
    if has_best and not last:
        raise InputError(f"{out} has no last/ to resume from; go on from its best model with --from and a new --out")
    return earlier, last


def _no_run(out: Path) -> InputError:
    nearby = [out.parent / records.RUN, *out.parent.glob(f"*/{records.RUN}"), *out.glob(f"*/{records.RUN}")]
    likely = get_close_matches(str(out), [str(file.parent) for file in nearby if os.access(file, os.R_OK)], 1)
    problem = f"holds no {records.RUN}" if out.exists() else "does not exist"
    return InputError(
        f"there is no run to resume: {out} {problem}" + (f"; did you mean {likely[0]}?" if likely else "")
    )


def _continued(recipe: Recipe, earlier: Record) -> Recipe:
    recorded, asked = records.recipe_of(earlier), recipe.settings(only_set=True)
    settings = recorded.settings()
    changes = {name: value for name, value in asked.items() if name.startswith(_CHANGEABLE)}
    for name, value in asked.items():
        if name not in changes and value not in (settings[name], None, "auto"):
            raise InputError(f"{name} is {settings[name]!r} in this run, and cannot become {value!r} on resuming", name)
    return recorded.with_overrides(changes)


def _restore(last: Checkpoint, stepper: Stepper) -> State:
    tensors = read_optimizer_file(last.folder)
    stepper.load_state({name: value for name, value in tensors.items() if not name.endswith("/value")})
    try:
        return State.model_validate(read_json(last.folder / STATE_FILE))
    except ValidationError as error:
        raise CheckpointError(f"{last.folder / STATE_FILE} is damaged: {error.errors()[0]['msg']}") from None


def _describe(prepared: Prepared, stepper: Stepper, hardware: Hardware) -> Record:
    config, recipe = prepared.config, prepared.recipe
    classes = len(config.labels) if isinstance(config, ClassifierConfig) else config.vocab_size
    weights = list(stepper.model.parameters())
    return {
        "format": records.FORMAT,
        "recipe": recipe.settings(),
        "seed": recipe.train.seed,
        "versions": {"python": platform.python_version()}
        | {name: _version(name) for name in ("tokenmill", "torch", "tokenizers", "numpy")},
        "device": hardware.name,
        "processes": hardware.processes,
        "threads": torch.get_num_threads(),
        "precision": stepper.precision,
        "data": {
            "sources": list(recipe.data.sources),
            "sha256": prepared.digests,
            "tokens": {name: split.target_count for name, split in prepared.splits.items()},
        },
        "parameters": sum(weight.numel() for weight in weights),
        "trained_parameters": sum(weight.numel() for weight in weights if weight.requires_grad),
        "classes": classes,
        "uniform_loss": math.log(classes),
        "result": None,
    }


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # run from a source tree
        return None


def _finish(out: Path, run: Record, state: State, reason: str, leads: bool) -> None:
    if leads and reason not in ("paused", "interrupted"):
        kept = {"step", "seconds", "tokens", "best_step", "smoothing", "initial", "best", "last"}
        run["result"] = {"reason": reason, **state.model_dump(include=kept)}
        records.write_json(out / records.RUN, run)


@contextmanager
def _deferred_signals(loop: Loop) -> Iterator[None]:
    """A first signal lets the update finish and the run be saved. A second Ctrl-C stops at once."""

    def note(number: int, _: object) -> None:
        if loop.interrupted and number == signal.SIGINT:
            raise KeyboardInterrupt
        loop.interrupted = True

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _explained() -> Iterator[None]:
    """Failures of the machine that a setting avoids."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in cause:
            advice = "lower train.batch_size and raise train.accumulation, or choose a smaller model"
            raise TokenmillError(f"out of memory: {advice} ({cause})") from None
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise TokenmillError(f"torch.compile failed; go on with --set train.compile=false ({cause})") from None
        raise

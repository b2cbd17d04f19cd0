"""`shardfit generate`: a model's replies to some prompts, and optionally its base model's.

Modules that import transformers are imported inside the functions, so that `--server` starts quickly.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.errors import BadInput, Stopped
from launcher.hardware.inventory import HardwareFlags, find_hardware, on_the_cpu_without_gpus
from launcher.launch.origin import is_one_of_several
from launcher.recipe.compose import load_recipe
from launcher.recipe.layers import Override
from launcher.recipe.schema import Recipe
from launcher.reporting.replies import ReplyPrinter
from launcher.results.generation.decoding import Deliver, PromptOptions
from launcher.results.generation.prompt_files import PromptRow, read_prompt_rows
from launcher.results.generation.prompt_images import checked_images, images_of
from launcher.results.generation.prompts import Prompt, as_shown, checked_prompts
from launcher.results.generation.reply_file import ReplyFile
from launcher.results.generation.transcript import Transcript, prompt_fields, reply_fields
from launcher.runs.checkpoints.choosing import CheckpointChoice
from launcher.utils import signals

if TYPE_CHECKING:
    from launcher.results.trained_model import TrainedModel

log = logging.getLogger(__name__)

# The prompt length, in tokens, for which memory is reserved when prompts are typed and so are not known in advance.
_TYPED_TOKENS = 2048


@dataclass(frozen=True)
class GenerateRequest:
    """The arguments of `shardfit generate`."""

    # One prompt, a list of prompts, an iterator of prompts that are typed one by one, or a file of prompts.
    prompts: str | Path | Iterable[Any]
    images: Any
    overrides: list[Override]
    options: PromptOptions
    to: Path | None
    printer: ReplyPrinter | None


def generate(
    place: str, wanted: CheckpointChoice, request: GenerateRequest, flags: HardwareFlags, trust_remote_code: bool
) -> list[dict[str, Any]]:
    """Answer the prompts on this machine's devices. Returns the `replies` that `--json` prints."""
    from launcher.launch.generation_task import generate_here
    from launcher.results.generation.answering import Generation
    from launcher.results.locating import held_place
    from launcher.results.opening import open_to_run, recipe_of

    with held_place(place, wanted) as held:
        recipe = recipe_of(held, request.overrides)
        rows = _rows(request, recipe)
        trained = open_to_run(held, recipe, trust_remote_code)
        if request.options.with_base and not trained.has_base:
            raise BadInput(f"{place} was not tuned from a known model, so it has no base. Leave --base out.")
        flags = on_the_cpu_without_gpus(flags)
        if rows is None or (request.printer and len(rows) == 1 and not request.to):
            prompts = _typed(request, recipe) if rows is None else [rows[0].prompt]
            return _streamed(trained, flags, prompts, request)

        def answer(prompts: list[Prompt], places: list[str], deliver: Deliver) -> None:
            # Under torchrun or srun, the other processes may be using the other devices.
            most_copies = 1 if is_one_of_several() else None
            hardware = find_hardware(flags, to_run=True)
            generate_here(Generation.of(trained, hardware, prompts, request.options, places, most_copies), deliver)

        return _batched(rows, request, recipe, answer, partial(_settings_of_model, trained))


def generate_by_server(url: str, model: str, request: GenerateRequest) -> list[dict[str, Any]]:
    """Send the prompts to an OpenAI-compatible server, on which the model has the name `model`."""
    from launcher.results.generation.server import Server

    options = request.options
    recipe = load_recipe({"model.name": "served/model"}, request.overrides)
    server = Server(url, model)
    system = recipe.data.system_prompt if options.system is None else options.system

    def answer(prompts: list[Prompt], places: list[str], deliver: Deliver) -> None:
        with signals.interruptible():
            for index, reply in server.replies(prompts, options.decoding, system=system, is_raw=options.is_raw):
                deliver(index, False, reply)

    rows = _rows(request, recipe)
    if rows is not None:
        return _batched(rows, request, recipe, answer, lambda: {"model": f"{server.model} on a server"})
    results = []
    for prompt in _typed(request, recipe):
        results += _batched([_as_row(prompt)], request, recipe, answer, dict)
    return results


def _rows(request: GenerateRequest, recipe: Recipe) -> list[PromptRow] | None:
    """Read and check all the prompts. Returns None if they will be typed one by one."""
    data = recipe.data
    images = checked_images(request.images, data)
    if not isinstance(request.prompts, Path):
        if isinstance(request.prompts, Iterator) and request.printer and not request.to:
            return None
        return list(map(_as_row, checked_prompts(request.prompts, images, data.fetch_images)))

    # The run's `data.image_dir` is for the run's data. The paths in this file start from the file's folder.
    if not recipe.is_overridden("data.image_dir"):
        data = data.model_copy(update={"image_dir": None})
    sheet = data.split if recipe.is_overridden("data.split") else "train"
    rows = read_prompt_rows(request.prompts, data, sheet)
    if not images:
        return rows
    prompts = checked_prompts([row.prompt for row in rows], images)
    return [replace(row, prompt=prompt) for row, prompt in zip(rows, prompts, strict=True)]


def _as_row(prompt: Prompt) -> PromptRow:
    return PromptRow(prompt, prompt_fields(prompt), file=Path("the prompts"))


def _typed(request: GenerateRequest, recipe: Recipe) -> Iterator[Prompt]:
    assert isinstance(request.prompts, Iterator)
    images = checked_images(request.images, recipe.data)
    return (checked_prompts([prompt], images, recipe.data.fetch_images)[0] for prompt in request.prompts)


def _batched(
    rows: list[PromptRow],
    request: GenerateRequest,
    recipe: Recipe,
    answer: Callable[[list[Prompt], list[str], Deliver], None],
    settings_of_model: Callable[[], dict[str, Any]],
) -> list[dict[str, Any]]:
    """Answer the rows that the file `request.to` does not have yet, and print or write the replies in order."""
    with signals.listening(), ExitStack() as stack:
        file = None
        if request.to:
            settings = _deciding_settings(request.options, recipe) | settings_of_model()
            file = stack.enter_context(ReplyFile(request.to, rows, settings))
        prompts = [row.prompt for row in rows]
        transcript = stack.enter_context(Transcript(prompts, request.options.with_base, file, request.printer))
        first = len(transcript.results)
        if first:
            log.info("%s already has %s of the %s replies.", request.to, f"{first:,}", f"{len(rows):,}")
        if first == len(rows):
            return transcript.results

        places = [row.place or f"prompt {number}" for number, row in enumerate(rows, 1)]
        try:
            answer(prompts[first:], places[first:], lambda index, *reply: transcript.add(first + index, *reply))
        except Stopped as stop:
            kept = f"{request.to} has {len(transcript.results):,} of {len(rows):,} replies."
            stop.progress = kept if file else "Not every prompt was answered."
            stop.outlook = stop.outlook if file else "With --to, a command keeps its replies and resumes."
            raise
    transcript.summarise()
    return transcript.results


def _deciding_settings(options: PromptOptions, recipe: Recipe) -> dict[str, Any]:
    """Return what decides the replies besides the model and the prompts, under the names that the user would type."""
    flags = asdict(options.decoding) | {"base": options.with_base, "raw": options.is_raw, "system": options.system}
    of_data = recipe.data.model_dump(include={"system_prompt", "template_args", "date", "image_tokens"})
    named_flags = {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
    return named_flags | {f"data.{name}": value for name, value in of_data.items()}


def _settings_of_model(trained: "TrainedModel") -> dict[str, Any]:
    """Return what decides a model's replies, including the files that a user may edit between two commands."""
    from launcher.results.exporting.serving import Serving

    recipe = trained.recipe
    serving = Serving.of(trained.spec, recipe.data, trained.record.has_conversations)
    template = str(serving.tokenizer and serving.tokenizer.chat_template)
    return {
        "model": trained.identity(),
        "chat template": hashlib.sha256(template.encode()).hexdigest()[:16],
        "generation config": serving.generation_settings() | {"transformers_version": None},
        "train.precision": recipe.train.precision if recipe.is_overridden("train.precision") else None,
    }


def _streamed(
    trained: "TrainedModel", flags: HardwareFlags, prompts: Iterable[Prompt], request: GenerateRequest
) -> list[dict[str, Any]]:
    """Answer each prompt when it arrives, and print the reply as it grows."""
    from launcher.results.generation.answering import Generation, encoder_for
    from launcher.results.generation.placement import Demand

    options = request.options
    printer = request.printer
    assert printer
    known = prompts if isinstance(prompts, list) else []
    has_images = bool(request.images) or any(map(images_of, known))
    encoder = encoder_for(trained, options, has_images)
    longest = max((len(encoder.encode(prompt).ids) for prompt in known), default=_TYPED_TOKENS)
    demand = Demand(1, longest, options.decoding.max_new_tokens, has_images)
    responder = Generation.placed(trained, find_hardware(flags, to_run=True), options, demand).load(0)

    results = []
    for prompt in prompts:
        encoded = encoder.encode(prompt)
        base = responder.streamed(encoded, options.decoding, of_base=True) if options.with_base else None
        show = printer.begin(as_shown(prompt), base.text if base else None)
        reply = responder.streamed(encoded, options.decoding, of_base=False, show=show)
        printer.end(reply.is_cut)
        results.append(prompt_fields(prompt) | reply_fields(reply, base))
    return results

"""A generation job: a trained model, the prompts that it has to answer, and the devices that its copies are on."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from launcher.errors import BadInput
from launcher.hardware.devices import Hardware
from launcher.model.stock_copy import build_for_answering
from launcher.results.generation.decoding import Deliver, EncodedPrompt, PromptOptions
from launcher.results.generation.encoding import PromptEncoder
from launcher.results.generation.placement import Copy, Demand, describe_copies, place_copies
from launcher.results.generation.prompt_images import images_of
from launcher.results.generation.prompts import Prompt
from launcher.results.generation.responder import Responder, answering_dtype
from launcher.results.trained_model import TrainedModel

log = logging.getLogger(__name__)

# A copy answers this many prompts with one set of weights before it swaps the base's and the trained weights. For a
# fully trained model, a swap takes as long as loading.
_PROMPTS_PER_SWAP = 2048


@dataclass(frozen=True)
class Generation:
    """A generation job, which can be pickled and sent to the processes that hold the model's copies."""

    trained: TrainedModel
    prompts: list[EncodedPrompt]
    options: PromptOptions
    hardware: Hardware
    copies: list[Copy]
    dtype: torch.dtype
    has_images: bool
    # The prompts that have images, by index. A processor cannot be pickled, so another process encodes these again.
    with_images: dict[int, Prompt] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prompts": [replace(prompt, image_inputs=None) for prompt in self.prompts]}

    @classmethod
    def of(
        cls,
        trained: TrainedModel,
        hardware: Hardware,
        prompts: Sequence[Prompt],
        options: PromptOptions,
        places: Sequence[str] = (),
        most_copies: int | None = None,
    ) -> Self:
        """Tokenize the prompts and place the model. `places` says where each prompt comes from, for error messages."""
        with_images = {index: prompt for index, prompt in enumerate(prompts) if images_of(prompt)}
        has_images = bool(with_images)
        encoder = encoder_for(trained, options, has_images)
        encoded = []
        for index, prompt in enumerate(prompts):
            try:
                encoded.append(encoder.encode(prompt))
            except BadInput as error:
                raise BadInput(f"{places[index]}: {error}") if places else error from None
        longest = max(len(prompt.ids) for prompt in encoded)
        demand = Demand(len(encoded), longest, options.decoding.max_new_tokens, has_images, most_copies)
        return replace(cls.placed(trained, hardware, options, demand), prompts=encoded, with_images=with_images)

    @classmethod
    def placed(cls, trained: TrainedModel, hardware: Hardware, options: PromptOptions, demand: Demand) -> Self:
        """Place the model for prompts that are not known yet."""
        spec = trained.spec.with_vision() if demand.has_images else trained.spec
        dtype = answering_dtype(trained, hardware)
        copies = place_copies(build_for_answering(spec, dtype), spec.traits, hardware, dtype, demand)
        log.info("Answering with %s: %s.", trained.title, describe_copies(copies, hardware.noun))
        generation = cls(
            trained=trained.for_ranks(options.with_base),
            prompts=[],
            options=options,
            hardware=hardware,
            copies=copies,
            dtype=dtype,
            has_images=demand.has_images,
        )
        generation.fetch_weights()
        return generation

    def fetch_weights(self) -> None:
        """Download the weights if they are on the Hub, before several processes need them and a watchdog runs."""
        for spec in (self.trained.spec, self.trained.start):
            spec.source.weight_files()

    def load(self, number: int, beat: Callable[[], None] = lambda: None) -> Responder:
        """Load the copy of the model that has this number."""
        return Responder(self.trained, self.hardware, self.copies[number], self.dtype, self.has_images, beat)

    def answer_share(self, number: int, deliver: Deliver, beat: Callable[[], None] = lambda: None) -> None:
        """Load the copy that has this number, and answer its share of the prompts. The copies take prompts in turn."""
        share = range(number, len(self.prompts), len(self.copies))
        encoded = {index: self.prompts[index] for index in share}
        if bare := [index for index, prompt in encoded.items() if prompt.images and not prompt.image_inputs]:
            encoder = encoder_for(self.trained, self.options, has_images=True)
            encoded |= {index: encoder.encode(self.with_images[index]) for index in bare}
        responder = self.load(number, beat)

        def answer(indices: range, of_base: bool) -> None:
            prompts = [encoded[index] for index in indices]
            responder.answer(
                prompts, self.options.decoding, of_base, lambda n, reply: deliver(indices[n], of_base, reply)
            )

        if not self.options.with_base:
            answer(share, of_base=False)
            return
        order = [False, True]
        for start in range(0, len(share), _PROMPTS_PER_SWAP):
            for of_base in order:
                answer(share[start : start + _PROMPTS_PER_SWAP], of_base)
            order.reverse()  # Go on with the weights that are loaded.


def encoder_for(trained: TrainedModel, options: PromptOptions, has_images: bool) -> PromptEncoder:
    was_run_on_images = bool(trained.record.images and trained.record.images.backend)
    return PromptEncoder.for_model(
        trained.spec,
        trained.recipe.data,
        has_images=has_images or was_run_on_images,
        has_conversations=trained.record.has_conversations,
        is_raw=options.is_raw,
        system=options.system,
    )

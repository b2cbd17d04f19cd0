"""Sampling replies on a vLLM server, which gets the current adapter for each step.

Rank 0 writes the adapter in the run folder, has the server load it, samples, and then unloads and deletes it. Every
adapter gets a new name and a new path, because vLLM reuses the cached prefixes of an adapter that it has seen.

Two checks show that the server runs our weights. The *gap* is the mean absolute difference between the server's and the
trainer's log-probabilities of the sampled tokens. It is large under another base model, and `check_gap` stops the run.
But it cannot show that a server ignores the adapter, or a part of it: a new adapter changes nothing, and a run with a
small learning rate may end before its effect exceeds bf16's rounding. So before the first step the server is given
*test adapters*, one for each kind of adapted module, with large random weights. Each has to change its output.
"""

import logging
import math
import re
import shlex
import shutil
import statistics
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.engines.base import Engine
from launcher.errors import RunFailed
from launcher.hardware.devices import DTYPES
from launcher.hardware.meters import Activity
from launcher.model.spec import ModelSpec
from launcher.results.exporting.adapter_notes import config_for_servers, vllm_rank
from launcher.results.exporting.model_folder import ModelFolderWriter, Read
from launcher.results.exporting.serving import Serving
from launcher.results.generation.choosing import noise_source
from launcher.results.generation.decoder import reply_limit
from launcher.results.generation.decoding import Decoding, EncodedPrompt, Reply
from launcher.results.generation.endpoint import Patience
from launcher.results.generation.response_parsing import reply_from
from launcher.runs.lock import check_still_held
from launcher.training.first_rank import on_first_rank
from launcher.training.job import Job
from launcher.training.sampling.vllm_client import Group, Sample, VllmClient
from launcher.utils.disk import explaining_no_room
from launcher.utils.terminal import Counting

log = logging.getLogger(__name__)

# The largest gap, in nats a token, that rounding explains. docs/rewards.md has the measurements behind it.
MAX_GAP = 0.15
# How many tokens a test adapter is tried on.
_TEST_TOKENS = 16
# A test adapter changes a module's output by about this share of the size of the module's input.
_TEST_STRENGTH = 0.5


def check_gap(gap: float, step: int) -> None:
    """Raise `RunFailed` if the gap of a step shows that the server is not running the trainer's weights."""
    if gap <= MAX_GAP:
        return
    raise RunFailed(
        f"at step {step}, the server is not running this job's weights. Its log-probabilities differ from the "
        f"trainer's by {gap:.3f} a token, and rounding explains at most {MAX_GAP}. Check that it serves model.name at "
        "the same revision, with no --quantization or --kv-cache-dtype, and run the same command again. Or set "
        "objective.server=null, so that the job's own devices sample."
    )


def start_command(spec: ModelSpec) -> str:
    """Return the command that starts a vLLM server for a job."""
    assert spec.adapter
    repository = spec.source.repository
    words = ["vllm", "serve", repository.name]
    if repository.revision:
        words += ["--revision", repository.revision]
    words += ["--enable-lora", "--max-lora-rank", str(vllm_rank(spec.adapter.config.r))]
    if spec.adapter.config.target_parameters:
        words.append("--enable-mixed-moe-lora-format")
    words += ["--logprobs-mode", "processed_logprobs", "--host", "127.0.0.1"]
    return f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {shlex.join(words)}"


class ServedSampler:
    """Generates replies on the job's `objective.server`, with the adapter that `engine` holds."""

    patience = Patience(attempts=4, first_wait_seconds=2)

    def __init__(self, engine: Engine, job: Job, activity: Activity) -> None:
        assert job.spec.adapter and job.recipe.objective.server
        self._engine = engine
        self._job = job
        self._activity = activity
        self._url = job.recipe.objective.server
        self._config = config_for_servers(job.spec.adapter.config)
        self._writer = ModelFolderWriter(job.spec, DTYPES[job.plan.precision])
        self._serving = Serving.of(job.spec, job.recipe.data, job.corpus.has_conversations)
        self._vocabulary = job.spec.config().get_text_config().vocab_size
        self._folder = job.folder.served.absolute()
        self._is_checked = False

    def replies(self, prompts: Sequence[EncodedPrompt], decoding: Decoding, step: int) -> list[Reply]:
        """Return a reply to each prompt, in order, with its `log_probs`.

        Every rank must call this with the same arguments. If the server fails, all ranks raise the same error.
        """
        assert not any(prompt.images for prompt in prompts)
        self._activity.beat(f"sampling on the server for step {step}")
        adapter = self._gather_adapter()
        return on_first_rank(partial(self._ask_server, adapter, prompts, decoding, step))

    def _gather_adapter(self) -> dict[str, Tensor]:
        """Return the adapter's tensors on rank 0, in host memory.

        All are gathered before any is written, so that a failed write leaves no rank waiting in an all-gather.
        """
        adapter = {}

        def gather(name: str) -> Tensor:
            self._activity.beat()
            tensor = self._engine.gather_parameter(name)
            if dist.get_rank() == 0:
                adapter[name] = tensor.to("cpu", copy=True)
            return tensor

        self._engine.free_buffers()
        self._writer.assist(gather)
        return adapter

    def _ask_server(
        self, adapter: dict[str, Tensor], prompts: Sequence[EncodedPrompt], decoding: Decoding, step: int
    ) -> list[Reply]:
        # Copies of a prompt share a request, so that the server computes the prompt once.
        copies: dict[bytes, list[int]] = {}
        for index, prompt in enumerate(prompts):
            copies.setdefault(prompt.digest, []).append(index)
        members = list(copies.values())
        groups = [self._group(prompts[indices[0]], len(indices), decoding, step) for indices in members]

        replies = {}
        with closing(
            VllmClient(self._url, start_command(self._job.spec), self._activity.beat, self.patience)
        ) as client:
            self._check_context(client, groups)
            if not self._is_checked:
                self._check_server(client, adapter, decoding)
                self._is_checked = True
            with (
                self._on_server(client, adapter.__getitem__, f"step-{step}") as model,
                Counting("Replies of the server", len(prompts)) as progress,
            ):
                arriving = client.sample(model, groups, decoding.temperature, decoding.top_p, self._serving.stops)
                for number, samples in arriving:
                    for index, sample in zip(members[number], samples, strict=True):
                        replies[index] = self._reply(client, prompts[index], sample)
                    progress.add(len(samples))
        return [replies[index] for index in range(len(prompts))]

    def _group(self, prompt: EncodedPrompt, size: int, decoding: Decoding, step: int) -> Group:
        # vLLM seeds a request's replies with consecutive numbers, so the seeds of two steps have to lie far apart.
        seed = int(noise_source(prompt, decoding).integers(2**62, size=step + 1)[step])
        return Group(prompt.ids, size, reply_limit(self._job.spec.traits, prompt, decoding), seed)

    def _reply(self, client: VllmClient, prompt: EncodedPrompt, sample: Sample) -> Reply:
        if not all(0 <= token < self._vocabulary for token in sample.tokens):
            raise client.error("sampled a token that this job's model does not have, so it runs another model")
        is_cut = sample.tokens[-1] not in self._serving.stops
        if self._serving.tokenizer is None:
            return Reply(text="", tokens=sample.tokens, is_cut=is_cut, log_probs=sample.log_probs)
        return replace(reply_from(self._serving.tokenizer, prompt, sample.tokens, is_cut), log_probs=sample.log_probs)

    @contextmanager
    def _on_server(self, client: VllmClient, read: Read, label: str) -> Iterator[str]:
        """Write an adapter as `export` does and have the server load it. Yield the name by which to ask for it."""
        check_still_held(self._job.folder.path, self._job.lock_token)
        folder = self._folder / f"shardfit-{label}-{uuid.uuid4().hex[:12]}"

        def read_with_beat(name: str) -> Tensor:
            self._activity.beat()
            return read(name)

        try:
            with explaining_no_room(self._folder, "Make room there, and run the same command again."):
                folder.mkdir(parents=True)
                self._writer.write_adapter(read_with_beat, folder)
            with client.loaded(folder, has_fused_experts=bool(self._config.target_parameters)) as name:
                yield name
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _check_context(self, client: VllmClient, groups: list[Group]) -> None:
        base = client.base_model()
        if not self._is_checked:
            log.info("Replies are sampled at %s, which runs %.200r.", client.url, base.source)
        longest = max(len(group.prompt_ids) + group.max_tokens for group in groups)
        if base.context and longest > base.context:
            raise RunFailed(
                f"a prompt and its longest reply have {longest:,} tokens, and the server at {client.url} takes "
                f"{base.context:,}. Start it with a larger --max-model-len, and run the same command again."
            )

    def _check_server(self, client: VllmClient, adapter: dict[str, Tensor], decoding: Decoding) -> None:
        """Raise `RunFailed` if the server ignores a part of the adapter, or misreports its log-probabilities."""
        client.unload_all_in(self._folder)
        generator = torch.Generator().manual_seed(0)
        # Special tokens, such as an image's placeholder, lie at the ends of a vocabulary.
        ids = torch.randint(self._vocabulary // 4, self._vocabulary // 2, [_TEST_TOKENS], generator=generator).tolist()

        def test_adapter(kind: str | None) -> Read:
            """Return a reader of an adapter that is random in one kind of module, and zero in the others."""

            def read(name: str) -> Tensor:
                shape = adapter[name].shape  # The last dimension is the input, in both A and B.
                if _kind_of(name) != kind:
                    return torch.zeros(shape)
                size = _TEST_STRENGTH * self._config.r / self._config.lora_alpha if ".lora_B." in name else 1
                return torch.randn(shape, generator=generator) * size / math.sqrt(shape[-1])

            return read

        with self._on_server(client, test_adapter(None), "test") as model:
            # At a temperature of 1, vLLM's default of raw log-probabilities gives the same values.
            if decoding.temperature != 1 and not client.reports_processed_log_probs(model, ids):
                raise client.error(
                    f"reports log-probabilities that leave out objective.temperature={decoding.temperature:g}, unless "
                    "it has --logprobs-mode processed_logprobs"
                )
            unchanged = client.score(model, ids)
            noise = _mean_gap(client.score(model, ids), unchanged)

        kinds = list(dict.fromkeys(map(_kind_of, adapter)))
        ignored = []
        for kind in kinds:
            with self._on_server(client, test_adapter(kind), "test") as model:
                if _mean_gap(client.score(model, ids), unchanged) <= 2 * noise + 1e-7:
                    ignored.append(kind)
        if ignored == kinds:
            raise RunFailed(
                f"the server at {client.url} loads this job's adapter but ignores it, so it would sample from the base "
                "model. Use a vLLM that has LoRA for this model, or set objective.server=null."
            )
        if ignored:
            raise RunFailed(
                f"the server at {client.url} ignores the adapter on {', '.join(ignored)}. Start it without "
                "--lora-target-modules, leave those out of method.targets, or set objective.server=null."
            )


def _kind_of(name: str) -> str:
    """Return the kind of module that a LoRA matrix belongs to, such as `model.layers.*.self_attn.q_proj`."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name.partition(".lora_")[0])


def _mean_gap(first: list[float], second: list[float]) -> float:
    return statistics.fmean(abs(one - other) for one, other in zip(first, second, strict=True))

"""The two kinds of job that `shardfit evaluate` starts: measuring a model's loss, and generating its replies.

Under SLURM, each srun task imports this module to unpickle a request. Such a task only starts the rank processes. So
the modules that import transformers, which is slow, are imported inside the methods.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from launcher.hardware.devices import Hardware
from launcher.hardware.inventory import find_hardware
from launcher.launch.job_request import JobRequest
from launcher.launch.origin import is_one_of_several
from launcher.launch.slurm.allocation import Allocation
from launcher.launch.start import start_job
from launcher.results.generation.decoding import Answers, PromptOptions, Reply
from launcher.results.generation.prompts import Prompt
from launcher.runs.lock import RunLock
from launcher.utils import signals
from launcher.utils.terminal import Counting

if TYPE_CHECKING:
    from launcher.launch.evaluation_task import EvaluationTask
    from launcher.launch.generation_task import GenerationTask
    from launcher.results.generation.answering import Generation


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest(JobRequest):
    # The checkpoint, the folder or the Hub repository to evaluate.
    model: str
    with_base: bool

    is_resumable = False

    def prepare(self, hardware: Hardware, lock: RunLock) -> "EvaluationTask":
        from launcher.launch.evaluation_task import EvaluationTask
        from launcher.preparation.evaluation import prepare_evaluation

        job = prepare_evaluation(self, self.model, hardware, self.with_base)
        return EvaluationTask(hardware, self.stall_timeout, job, self)


@dataclass(frozen=True, kw_only=True)
class RepliesRequest(JobRequest):
    """A request for a model's replies to some prompts. Its base answers too if `options` says so, and it has one."""

    model: str
    prompts: list[Prompt]
    # Where each prompt comes from, for error messages.
    places: list[str]
    options: PromptOptions

    is_resumable = False

    def run(self) -> Answers:
        """Generate the replies on all of the job's devices. On one machine, that needs no process group."""
        allocation = Allocation.here()
        if is_one_of_several() or (allocation and allocation.needs_srun):
            gathered: Answers = start_job(self)
            return gathered
        from launcher.launch.generation_task import generate_here

        with signals.listening():
            with signals.interruptible():
                generation = self._generation(find_hardware(self.hardware, to_run=True))
            answers = Answers()
            with Counting("Replies", len(self.prompts) * (1 + generation.options.with_base)) as progress:

                def deliver(index: int, of_base: bool, reply: Reply) -> None:
                    answers.add(index, of_base, reply)
                    progress.add(1)

                generate_here(generation, deliver)
        return answers

    def prepare(self, hardware: Hardware, lock: RunLock) -> "GenerationTask":
        from launcher.launch.generation_task import GenerationTask

        return GenerationTask(hardware, self.stall_timeout, self._generation(hardware))

    def _generation(self, hardware: Hardware) -> "Generation":
        from launcher.preparation.evaluation import base_of
        from launcher.results.generation.answering import Generation
        from launcher.results.opening import open_to_run

        trained = open_to_run(self.model, self.recipe, self.trust_remote_code)
        has_base = self.options.with_base and base_of(trained, self.recipe) is not None
        options = replace(self.options, with_base=has_base)
        return Generation.of(trained, hardware, self.prompts, options, self.places)

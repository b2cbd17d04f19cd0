"""Recording a run's first training loss and its evaluation losses, for early stopping and choosing the best step."""

from launcher.training.job import Job


class LossHistory:
    def __init__(self, job: Job) -> None:
        self._patience = job.recipe.train.patience
        self._keeps_best = job.recipe.keeps_best
        # The evaluation loss, by step.
        self.losses = dict(job.resumed.manifest.evaluations) if job.resumed else {}
        self.first_loss = job.resumed.manifest.first_loss if job.resumed else None
        # The step with the lowest evaluation loss so far. It stays None if the run does not keep its best checkpoint.
        self.best = job.best_step

    def add(self, step: int, loss: float) -> None:
        self.losses[step] = loss
        if self._keeps_best and (self.best is None or loss < self.losses[self.best]):
            self.best = step

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `train.patience` evaluations in a row have not lowered the loss."""
        best_step = min(self.losses, key=self.losses.__getitem__, default=0)
        return self._patience is not None and sum(step > best_step for step in self.losses) >= self._patience

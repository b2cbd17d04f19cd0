"""A run's first loss and its evaluation losses, by which its steps are judged. Checkpoints store them."""

from launcher.training.job import Job


class LossHistory:
    def __init__(self, job: Job) -> None:
        self._patience, self._keeps_best = job.recipe.train.patience, job.recipe.keeps_best
        self.losses = dict(job.resumed.manifest.evaluations) if job.resumed else {}
        self.first_loss = job.resumed.manifest.first_loss if job.resumed else None
        # None unless the run keeps its best step.
        self.best = job.best_step

    def add(self, step: int, loss: float) -> None:
        self.losses[step] = loss
        if self._keeps_best and (self.best is None or loss < self.losses[self.best]):
            self.best = step

    @property
    def is_out_of_patience(self) -> bool:
        least = min(self.losses, key=self.losses.__getitem__, default=0)
        return self._patience is not None and sum(step > least for step in self.losses) >= self._patience

"""Whatever is done to a result, plain transformers with PEFT, loading it as its card says, gives the same model."""

import random
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import launcher
from launcher.utils.places import named_templates
from tests.support import results
from tests.support.cases import in_whole_matrix
from tests.support.results import evaluated, first_loss, load_by_card, loss_of, reported_loss, train
from tests.support.tokenizer import TEMPLATE

OPERATIONS = ["train on", "next stage", "dpo on top", "merge", "move", "clean"]
ASKED = [{"role": "user", "content": "Why?"}]
PROMPTS = [None, "Be brief.", 'Say "{{ 7 }}",\nand \\n.']


@dataclass
class Chain:
    """The latest result, and what the test itself knows that it was trained with."""

    chance: random.Random
    template: str = TEMPLATE
    system_prompt: str | None = None
    words: list = field(default_factory=list)
    is_scaled: bool = False
    place: Path = Path("base")
    loss: float | None = None
    links: int = 0

    @property
    def is_run(self):
        return (self.place / "run.json").exists()

    @property
    def folder(self):
        return self.place / "model" if self.is_run else self.place

    def new_name(self):
        self.links += 1
        return Path(f"link-{self.links}").absolute()

    def changes(self):
        """Draw some settings that make the next stage another model."""
        chance, overrides = self.chance, []
        if (name := chance.choice([None, "chatml", "own.jinja"])) and self.links < 2:
            overrides += [f"data.chat_template={name}", *([results.CHATML_TOKENS] if name == "chatml" else [])]
            self.template = named_templates()["chatml"].read_text() if name == "chatml" else results.OWN_TEMPLATE
        if prompt := chance.choice(PROMPTS):
            overrides.append(f"data.system_prompt={prompt}")
            self.system_prompt = prompt
        if chance.random() < 0.5:
            self.words.append(f"<w{self.links}>")
            overrides.append(f"model.special_tokens.added_tokens=['{self.words[-1]}']")
        if chance.random() < 0.5 and not self.is_scaled:
            overrides.append("model.rope_scaling={rope_type:yarn,factor:2}")
            self.is_scaled = True
        return overrides

    def train(self, *overrides):
        self.place = train(f"model.name={self.place}", f"output.dir={self.new_name()}", *overrides)

    def do(self, operation):
        if operation == "train on" and self.is_run and any(self.place.glob("checkpoints/step-*")):
            steps = launcher.list_runs(self.place)[0]["steps"] + 1
            launcher.train(self.place, [f"train.steps={steps}"], cpu_ranks=1)
        elif operation in ("train on", "next stage"):
            changes = self.changes() if operation == "next stage" else []
            self.train(*changes)
            assert changes or first_loss(self.place) == pytest.approx(self.loss, abs=1e-4)
        elif operation == "dpo on top":
            self.train("objective=dpo")
            assert first_loss(self.place) == pytest.approx(0.693147, abs=1e-4)
        elif operation == "merge":
            self.place = launcher.export(self.place, self.new_name(), merge=True)
        elif operation == "move":
            self.place = self.place.rename(self.new_name())
        elif self.is_run:
            assert launcher.clean(self.place)["ok"]
        if operation in ("merge", "move", "clean"):
            assert evaluated(self.place)["loss"] == pytest.approx(self.loss, abs=1e-4)
        else:
            is_on_pairs = "objective:\n  name: dpo" in (self.place / "recipe.yaml").read_text()
            self.loss = evaluated(self.place)["loss"] if is_on_pairs else reported_loss(self.place)

    def check(self):
        model, tokenizer = load_by_card(self.folder)
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        options = {"tokenize": False, "add_generation_prompt": True}
        expected = tokenizer.apply_chat_template([*system, *ASKED], chat_template=self.template, **options)
        assert tokenizer.apply_chat_template(ASKED, **options) == expected
        assert all(len(tokenizer.tokenize(word)) == 1 for word in self.words)
        assert loss_of(model, tokenizer) == pytest.approx(self.loss, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *in_whole_matrix(1, 2)])
def test_each_link_has_the_prompt_and_the_loss_that_shardfit_reported(here, seed):
    chain = Chain(random.Random(seed))
    chain.train(f"method={['qlora', 'lora', 'full'][seed % 3]}", *chain.changes())
    chain.loss = reported_loss(chain.place)
    chain.check()
    for operation in chain.chance.sample(OPERATIONS, len(OPERATIONS)):
        chain.do(operation)
        chain.check()

"""Finding out what a model needs and allows, by running experiments on it. Only the model's config is needed.

There is no list of supported architectures. Instead, the real transformers class runs a document of a few tokens on the
CPU, with cheap stand-ins for its weights (`weightless.py`). The resulting hidden states are the reference. Each probe
then reruns the model with one training feature turned on, such as packing. The feature is allowed only if the hidden
states still match the reference. `flow.py` probes pipeline stages, and `token_mixing.py` probes packing and context
parallelism. The findings are returned as `Traits`.
"""

import inspect
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from launcher.errors import Refusal, first_line
from launcher.model.forward.logits import LogitRule, fit_logit_rule
from launcher.model.probing.flow import probe_flow
from launcher.model.probing.probe_model import DOCUMENT, SHORT, ProbeModel, agree
from launcher.model.probing.token_mixing import obstacle_to_padding, probe_mixing
from launcher.model.towers import find_towers
from launcher.model.traits import LayerTraits, Traits
from launcher.model.vision.parts import find_vision_parts
from launcher.utils.threads import on_one_thread


def find_traits(config: PreTrainedConfig, trust_remote_code: bool) -> Traits:
    """Run a few tokens through the architecture in `config`, to find which training features it supports.

    Raise `Refusal` unless it is a causal language model with a linear output head.
    """
    if getattr(config, "is_encoder_decoder", False) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Refusal("unsupported", f"{config.model_type} is an encoder-decoder. Name a decoder-only model.")
    with torch.no_grad(), torch.random.fork_rng(devices=[]), on_one_thread():
        try:
            stock = ProbeModel(config, trust_remote_code, "eager")
            flow, cannot_stage = probe_flow(stock)
            if not cannot_stage and flow.is_chain:
                stock.skip_repeated_layers(flow)
            expected = stock.hidden(DOCUMENT)  # The reference hidden states, [tokens, hidden_size].
            if len(expected) != len(DOCUMENT):
                raise Refusal(
                    "unsupported", f"{stock.name} predicts several tokens at each position, not just the next."
                )
            if not agree(stock.hidden([*DOCUMENT[:-2], 1, 2])[:-2], expected[:-2]):
                message = f"{stock.name} lets tokens see later ones, so it cannot learn to predict them."
                raise Refusal("unsupported", message)
            towers = find_towers(stock.model, stock.weightless.unused)
            traits = Traits(
                layers=(LayerTraits(),) * len(stock.layers),
                vocabulary=min(stock.head.out_features, len(stock.model.get_input_embeddings().weight)),
                hidden_size=stock.head.in_features,
                unused=frozenset(stock.weightless.unused),
                logits=_logit_rule(stock),
                position_limit=_position_limit(stock),
                flow=flow,
                cannot_stage=cannot_stage,
                towers=towers,
                vision=find_vision_parts(stock.model, towers),
                layers_name=stock.prefix,
                zero_inputs=_zero_inputs(stock),
            )
        except Refusal:
            raise
        except Exception as error:
            message = f"{config.model_type} does not run as a causal language model: {first_line(error)}"
            raise Refusal("unsupported", message) from error
        traits = probe_mixing(traits, config, trust_remote_code, expected)
        return replace(traits, cannot_pad=traits.cannot_pack and obstacle_to_padding(stock, expected))


def _logit_rule(stock: ProbeModel) -> LogitRule:
    """Find how the model scales and soft-caps its logits after the output head.

    A hook replaces the head's output with known values, which are then compared with the logits that the model returns.
    """

    def logits_from(head_output: Tensor) -> Tensor:
        with stock.head.register_forward_hook(lambda _, args, output: head_output.expand_as(output).clone()):
            return stock.run(SHORT).logits[0, 0]

    rule = fit_logit_rule(logits_from, stock.head.out_features)
    if rule is None:
        raise Refusal("unsupported", f"{stock.name} does more to its logits than scale and cap them.")
    return rule


def _zero_inputs(stock: ProbeModel) -> tuple[str, ...]:
    """Return the names of the `token_type_ids` arguments that the model requires in training mode.

    We pass zeros for these arguments, which marks every token as text.
    """
    names = tuple(name for name in inspect.signature(stock.model.forward).parameters if name.endswith("token_type_ids"))
    if not names:
        return ()
    try:
        stock.model.train()
        stock.run(SHORT)
    except ValueError:
        return names
    finally:
        stock.model.eval()
    return ()


def _position_limit(stock: ProbeModel) -> int | None:
    """Return the number of positions in the model's fixed table of position embeddings, or None if it has no limit."""
    config = stock.model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or limit < 0 or getattr(config, "rope_parameters", None):
        return None
    tables = [module for module in stock.model.modules() if isinstance(module, nn.Embedding)]
    tables = [table for table in tables if table is not stock.model.get_input_embeddings()]
    if any(0 <= table.num_embeddings - limit <= 2 for table in tables):
        return limit
    if "position_ids" in inspect.signature(stock.model.forward).parameters:
        try:
            stock.run(DOCUMENT, position_ids=torch.arange(len(DOCUMENT))[None] + limit)
        except (IndexError, RuntimeError):
            return limit
    return None

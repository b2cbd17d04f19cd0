"""What a model needs and which training features it supports, as found by running it in `launcher.model.probing`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from launcher.kernels.recurrent.operations import RecurrentSite
from launcher.model.forward.logits import LogitRule
from launcher.model.vision.parts import VisionParts

# The decoder layers in which an image's tokens also attend to the later tokens of the same image.
TwoWay = Literal["nowhere", "all layers", "sliding layers"]


@dataclass(frozen=True)
class AttentionSite:
    """The shapes and options of one attention call in a model."""

    heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None
    softcap: bool
    dropout: bool


@dataclass(frozen=True)
class Flow:
    """How data flows through the model's layers. This determines how the model can be split into pipeline stages."""

    # The names of the parameters that the model reads `before` its first decoder layer, and `after` its last one.
    before: frozenset[str]
    after: frozenset[str]
    # The shape of one token's hidden state between layers.
    hidden_shape: tuple[int, ...]
    # The length of the tuple that a layer returns, or 0 if it returns a bare tensor.
    layer_outputs: int
    # The names of the linear modules on which an adapter would not work. The model reads such a module's weight, but
    # never calls the module, or calls it only under `no_grad`. A module is also listed if its `forward` does more than
    # one matmul, as shown by an output whose last dimension is not `out_features`.
    uncalled: frozenset[str]
    # The names of the linear modules whose input the model casts to `weight.dtype`. We do not quantize these, because
    # the model would then cast their input to uint8.
    cast_to_weight: frozenset[str] = frozenset()
    # The names of the parameters that the forward pass reads, but that get no gradient. Examples are the weights of the
    # module that selects the keys in sparse attention.
    gradientless: frozenset[str] = frozenset()
    # Whether two layers have a parameter in common.
    shares_weights: bool = False
    # Whether the layers take a second input computed before the first layer, such as Gemma 4's per-layer embeddings.
    # Every pipeline stage then computes that input for itself.
    feeds_layers: bool = False
    # The index of the last layer at which a pipeline stage can begin, or None if a stage can begin at any layer. There
    # is such a limit if the model's final layers reuse earlier layers' results, such as keys and values, because all of
    # those layers must then be on one stage.
    last_cut: int | None = None

    @property
    def is_chain(self) -> bool:
        """Whether each layer depends only on the previous layer's hidden states."""
        return not self.feeds_layers and self.last_cut is None

    def can_begin_stage(self, layer: int) -> bool:
        return self.last_cut is None or layer <= self.last_cut

    def as_layer_output(self, hidden: Any) -> Any:
        """Wrap hidden states in the form that this model's layers return: a bare tensor or a tuple."""
        return (hidden, *[None] * (self.layer_outputs - 1)) if self.layer_outputs else hidden


@dataclass(frozen=True)
class LayerTraits:
    """Describes the operations in one decoder layer that shardfit replaces with its own functions.

    `attention` lists the layer's attention operations, and `recurrent` lists its SSM scans and convolutions. Both are
    empty if shardfit replaces nothing in the layer.
    """

    attention: tuple[AttentionSite, ...] = ()
    recurrent: tuple[RecurrentSite, ...] = ()


@dataclass(frozen=True)
class ImageTraits:
    """How an image-text model's decoder takes images, as found by `launcher.model.probing.images`."""

    # The token whose embedding the model replaces with one of an image's vectors.
    image_token_id: int
    # The decoder's arguments that take a boolean mask of the image tokens, such as Qwen3-VL's `visual_pos_masks`.
    mask_arguments: tuple[str, ...]
    # The number of vectors of `hidden_size` that the vision tower computes for each image token.
    vectors_per_token: int
    # The index of the last decoder layer whose input receives outputs of the vision tower. It is 0 if those outputs
    # only replace token embeddings. Some models, such as Qwen3-VL, also add them to the inputs of later layers.
    last_layer_with_images: int
    two_way: TwoWay = "nowhere"
    # The most image tokens that one image may have, or None for any number. It is set if the model lets an image's
    # tokens attend to each other beyond its sliding window, which shardfit's attention does not do.
    most_image_tokens: int | None = None

    def reaches(self, layers: range, flow: Flow) -> bool:
        """Return whether the pipeline stage that holds `layers` needs the vision tower's outputs."""
        return layers.start <= self.last_layer_with_images or flow.feeds_layers


@dataclass(frozen=True)
class Traits:
    """What a model needs and which training features it supports, as found by running it on a few tokens.

    A field such as `cannot_pack` is None if that feature works. Otherwise it is a clause that the user sees after the
    word "because", such as "it attends within fixed chunks".
    """

    layers: tuple[LayerTraits, ...]
    vocabulary: int
    hidden_size: int
    logits: LogitRule
    # The size of the model's table of position embeddings, or None if it can compute any position.
    position_limit: int | None
    # The names of the parameters and buffers that a forward pass never reads.
    unused: frozenset[str]
    flow: Flow
    cannot_stage: str | None  # Why the model cannot be split into pipeline stages.
    # An image-text model has modules that do not run on text input, such as its vision encoder. This maps each such
    # module's name to its number of parameters.
    towers: dict[str, int]
    # The module name of the list of decoder layers, such as `model.layers`.
    layers_name: str
    # The modules that handle images. They are all among `towers`.
    vision: VisionParts = field(default_factory=VisionParts)
    # Extra inputs that the model requires in training, such as `token_type_ids`. We pass a zero for each token.
    zero_inputs: tuple[str, ...] = ()
    cannot_pack: str | None = None  # Why documents cannot be packed end to end in one row.
    cannot_split: str | None = None  # Why a sequence cannot be sharded for context parallelism.
    # Why documents cannot be batched as padded rows. This is checked only if they cannot be packed.
    cannot_pad: str | None = None
    # The model's calls that shardfit redirects to its own functions, keyed by the name of the calling module.
    # `attention` has the attention calls, and `recurrent` has the SSM scans and convolutions.
    attention: dict[str, AttentionSite] = field(default_factory=dict)
    recurrent: dict[str, tuple[RecurrentSite, ...]] = field(default_factory=dict)

    @property
    def cannot_run_apart(self) -> str | None:
        """Why the model's layers cannot be run independently, or None if they can.

        A layer is independent if it can be skipped, and can be rerun given only its input hidden states.
        """
        return self.cannot_stage or (None if self.flow.is_chain else "its layers take more than the hidden states")

    @property
    def can_share_prompts(self) -> bool:
        """Whether two replies, such as DPO's chosen and rejected, can share one copy of their prompt in a micro-batch.

        shardfit's attention function keeps the replies from seeing each other. So the model must have no other way for
        tokens to interact, such as an SSM scan or a convolution.
        """
        return bool(self.attention) and not self.recurrent and not self.cannot_split

    def layer_of(self, module: str) -> int:
        """Return the index of the decoder layer that contains a module, or 0 for a module outside the layers."""
        inside = module.removeprefix(f"{self.layers_name}.")
        return 0 if inside == module else int(inside.partition(".")[0])

    @property
    def recurrent_sites(self) -> list[RecurrentSite]:
        """The model's distinct scan and convolution calls."""
        return list(dict.fromkeys(site for sites in self.recurrent.values() for site in sites))

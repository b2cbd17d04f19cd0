import pytest

from tests.cuda.stand_in import machine
from tests.cuda.stand_in.models import hollow_image_model, hollow_model
from tests.support.tokenizer import make_tokenizer

pytest.register_assert_rewrite("tests.cuda.jobs")

# Published widths, since those decide the kernels. Few layers and a small vocabulary keep the runs quick.
_SMALL = {"vocab_size": 8192, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "llama": ("llama-3.1-8b", 4, {}),
    "odd-vocabulary": ("qwen3-8b", 2, {"vocab_size": 8193}),
    "gemma2": ("gemma-2-9b", 2, {}),
    "gemma3": ("gemma-3-27b", 2, {}),
    "mixture": ("qwen3-30b-a3b", 2, {"num_experts": 32, "num_local_experts": 32}),
    "gpt-oss": ("gpt-oss-20b", 2, {"num_local_experts": 8}),
    "hybrid": ("qwen3.5-9b", 4, {}),
}
# The shape, the tiny family whose tokenizer it gets, its layers, and the changes to its vision config.
IMAGE_MODELS = {
    "qwen3-vl-images": ("qwen3-vl-8b", "qwen3_vl", 4, {"depth": 4, "deepstack_visual_indexes": [0, 1, 2]}),
    "gemma3-images": ("gemma-3-27b", "gemma3", 2, {"num_hidden_layers": 4}),
}


@pytest.fixture(autouse=True)
def needs_torch_for_cuda(request):
    if request.node.get_closest_marker("slow") and not machine.is_available():
        pytest.skip("needs torch's CUDA build, which `scripts/setup-versions cuda` installs")


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    """Gives the folder of one of `MODELS`, with a tokenizer if asked, or of one of `IMAGE_MODELS`."""
    root = tmp_path_factory.mktemp("hollow")

    def make(name, has_tokenizer=False):
        if name in IMAGE_MODELS:
            folder = root / name
            return folder if folder.exists() else hollow_image_model(folder, *IMAGE_MODELS[name], **_SMALL)
        shape, layers, changes = MODELS[name]
        if not (folder := root / f"{name}-{has_tokenizer}").exists():
            hollow_model(folder, shape, layers, **_SMALL | changes)
            if has_tokenizer:
                make_tokenizer().save_pretrained(folder)
        return folder

    return make

"""Writing a trained model as a Hugging Face folder, one layer in memory at a time."""

import logging
from pathlib import Path

from launcher.errors import BadInput, RunFailed
from launcher.hardware.devices import DTYPES
from launcher.hardware.heap import release_freed_memory
from launcher.hardware.host import free_bytes
from launcher.model.result_record import ResultRecord
from launcher.results.exporting import destination, gguf
from launcher.results.exporting.adapter_notes import adapter_notes
from launcher.results.exporting.description import describe, write_record
from launcher.results.exporting.model_card import write_model_card
from launcher.results.exporting.model_folder import ModelFolderWriter, NotFinite
from launcher.results.exporting.trained_weights import TrainedWeights
from launcher.results.trained_model import TrainedModel
from launcher.utils.disk import explaining_no_room
from launcher.utils.units import format_bytes

log = logging.getLogger(__name__)


def write_model(
    trained: TrainedModel, to: Path, merge: bool = False, precision: str | None = None, gguf_type: str | None = None
) -> ResultRecord:
    """Export a trained model into the empty folder `to`, and return the content of its shardfit.json.

    Pass `gguf_type` if the export will be converted to GGUF afterwards. Any adapter is then merged, and the check for
    free disk space includes the GGUF file.
    """
    spec = trained.spec
    record = trained.record
    checkpoint = trained.checkpoint
    merges = bool(spec.adapter) and (merge or bool(gguf_type))
    if merge and not spec.adapter:
        log.info("This is a whole model, so there is no adapter to merge.")
    release_freed_memory(True)
    dtype = next((DTYPES[name] for name in DTYPES if name == precision), trained.dtype)
    weights = TrainedWeights(spec, checkpoint, trained.dtype)
    # If training changed a weight only slightly, rounding to the nearest 16-bit value could give back the base model's
    # weight and erase the update. So the changed weights are rounded stochastically in two cases:
    # - An adapter is being merged.
    # - The base model is stored in 16 bits, and the export's dtype differs from the training dtype, as with fp32
    #   training and a bf16 export.
    is_coarser = dtype != trained.dtype and spec.stored_item_bytes == 2
    written = spec.merged() if merges else spec
    writer = ModelFolderWriter(written, dtype, lambda name: (merges or is_coarser) and weights.is_changed(name))
    needed = writer.bytes + (gguf.needed_bytes(gguf_type, writer.bytes // dtype.itemsize) if gguf_type else 0)
    if (free := free_bytes(to)) < needed:
        raise BadInput(f"the export needs {format_bytes(needed)} in {to}, which has {format_bytes(free)} free.")
    try:
        with explaining_no_room(to, "Make room there, or choose another --to."), destination.filling(to) as draft:
            record = describe(draft, spec, trained.recipe.data, record)
            writer.write(weights.merged if merges else weights.trained, draft, record)
            write_model_card(draft, written, record, trained.recipe_file)
            record = write_record(draft, record)
    except NotFinite as error:
        raise RunFailed(f"{error} Export an earlier --step, or with --precision bf16.") from None
    except OSError as error:
        if checkpoint and not checkpoint.path.exists():
            raise RunFailed(f"the run deleted {checkpoint.path} while it was being read. Export again.") from None
        raise BadInput(f"cannot write to {to}: {error.strerror}. Choose another --to.") from None
    for note in adapter_notes(written, record, str(to)):
        log.warning("%s", note)
    is_best = checkpoint and checkpoint.manifest.best == record.step
    log.info("Exported %s%s%s.", trained.title, ", the best" if is_best else "", ", merged" if merges else "")
    return record

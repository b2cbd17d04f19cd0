"""The rows of a printed plan that describe how the ranks generate replies between steps."""

from launcher.parallel.sampling_plan import SamplingPlan
from launcher.utils.units import counted, format_bytes, format_seconds


def sampling_rows(sampling: SamplingPlan) -> list[tuple[str, str]]:
    """Return the label and the text of each row. A row that continues the one above has an empty label."""
    lengths = f"up to {sampling.max_new_tokens:,} tokens, after prompts of up to {sampling.longest_prompt:,}"
    time = f"about {format_seconds(sampling.seconds)} a round"
    if sampling.rounds:
        time += f", {format_seconds(sampling.total_seconds)} of the total for {counted(sampling.rounds, 'round')}"
    if sampling.evaluations:
        time += f" and {counted(sampling.evaluations, 'evaluation')}"
    streamed = sampling.layers - sampling.resident_layers
    layers = f"{streamed} of {sampling.layers} layers gathered for each token" if streamed else "all layers resident"
    memory = f"{format_bytes(sampling.needed_bytes)} a device, with a cache of {sampling.cache_tokens:,} tokens"
    return [
        ("Replies", f"{sampling.replies:,} a round, of {lengths}"),
        ("", f"{time} (modelled, if no reply ends early)"),
        ("", f"{memory} and {layers}"),
    ]

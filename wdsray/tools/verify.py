"""Decodes everything, and lists what is bad."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdsray.api.samples import Samples


def verify(samples: Samples, *, allow_pickle: bool = False) -> dict[str, Any]:
    """Decode everything, and list each bad sample and damaged shard.

    A sample with several bad fields is listed for the first. Of a video, every frame is decoded
    if PyAV is installed.

    Example:
        >>> for problem in verify(wdsray.read("shards/"))["problems"]:
        ...     print(problem["shard"], problem["key"], problem["problem"])

    Args:
        samples: What to check, before any `decode`. Its `on_error` does not apply.
        allow_pickle: Load pickles, which can run any code.

    Returns:
        The numbers of `shards`, `good_samples`, `bad_samples` and `damaged_shards`; the fields of
        unknown type, which are read but `not_decoded`; and the `problems`, each with its `kind`,
        `shard`, `key`, `field`, `problem` and `fix`.
    """
    from wdsray.common.progress import progress
    from wdsray.image import CenterCrop
    from wdsray.media.audio_video.decode_options import Audio, Video
    from wdsray.media.decoder import Decoder
    from wdsray.pipeline.planner import Planner
    from wdsray.tools.problems import Problems

    problems = Problems()
    samples = problems.watch(samples)
    planner = Planner(samples._pipeline)
    leaves, total, good = planner.metadata.leaves, planner.order.length(0), 0
    # Each frame is shrunk as soon as it is decoded, so that a long video takes little memory.
    video = Video(frames=None, image=CenterCrop(1).nearest()) if find_spec("av") else None
    audio = Audio() if video else None  # For a video's container that holds only sound.
    if total:
        with progress("Verifying", total, "samples") as advance:
            known, done = len(problems), 0
            decoded = samples.decode(allow_pickle=allow_pickle, audio=audio, video=video)
            for good, _ in enumerate(decoded.map(_discard), 1):
                if good % 64 == 0:
                    before, done = done, good + len(problems) - known
                    advance(done - before)
            advance(total - done)
    listed, decoder = problems.listed(), Decoder(video=video)
    fields = {name for leaf in leaves for name in leaf.fields.keys() - leaf.line_keys}
    return {
        "shards": sum(len(leaf.catalog.shards) for leaf in leaves),
        "good_samples": good,
        "bad_samples": len({(p["shard"], p["key"]) for p in listed if p["key"] is not None}),
        "damaged_shards": len({p["shard"] for p in listed if p["kind"] == "shard"}),
        "not_decoded": sorted(name for name in fields if decoder.for_field(name) is None),
        "problems": listed,
    }


def _discard(sample: Any) -> bool:
    return True

"""The fastest peers, on the work of `sides.wdsray_fused`. They come with the `peers` extra."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from ctypes.util import find_library
from itertools import groupby
from typing import Any

import torch

from benchmarks import data, sides

# On two cores, both are a little faster with spare threads.
_DALI_THREADS, _SPDL_THREADS = 4, 3


def dali(workload: str = "images") -> sides.Epoch:
    """On the CPU. It decodes only the crop, and hands over its buffers without a copy."""
    from nvidia.dali import fn, pipeline_def

    folder, batch = sides.jpegs(workload)

    @pipeline_def(batch_size=batch, num_threads=_DALI_THREADS, device_id=None, exec_dynamic=True)
    def crops() -> tuple[Any, Any]:
        jpegs, labels = fn.readers.webdataset(
            paths=data.shards(folder),
            ext=["jpg", "cls"],
            random_shuffle=True,
            initial_fill=sides.BUFFER,
            name="reader",
        )
        pixels = fn.decoders.image_random_crop(jpegs, random_area=[0.08, 1.0], device="cpu")
        # A negative width mirrors, which saves a pass over the pixels.
        width = sides.SIZE * fn.random.uniform(values=[-1.0, 1.0])
        return fn.resize(pixels, resize_x=width, resize_y=sides.SIZE), fn.pad(labels)

    pipeline = crops()
    pipeline.build()

    def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for _ in range(pipeline.epoch_size("reader") // batch):
            pixels, labels = pipeline.run()
            numbers = [int(digits.tobytes().rstrip(b"\0")) for digits in labels.as_array()]
            yield torch.from_dlpack(pixels.as_tensor()), torch.tensor(numbers)

    return lambda: sides.labels_of(batches())


def spdl(workload: str = "images") -> sides.Epoch:
    """Its own tar parser and FFmpeg's decoder and filters, in threads."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    if not find_library("avdevice"):
        raise ModuleNotFoundError("SPDL finds no FFmpeg libraries on the system", name="spdl")
    folder, batch = sides.jpegs(workload)

    def stored() -> Iterator[dict[str, bytes]]:
        shards = data.shards(folder)
        for shard in random.sample(shards, len(shards)):
            with open(shard, "rb") as file:
                members = spdl.io.iter_tarfile(file)
                for _, sample in groupby(members, lambda member: member[0].partition(".")[0]):
                    yield {name.partition(".")[2]: content for name, content in sample}

    def frame(jpeg: bytes) -> Any:
        packets = spdl.io.demux_image(jpeg)
        left, top, right, bottom = sides.random_box(packets.width, packets.height)
        filters = [
            f"crop={right - left}:{bottom - top}:{left}:{top}",
            *["hflip"] * random.getrandbits(1),
            f"scale={sides.SIZE}:{sides.SIZE}:flags=bilinear",
            "format=rgb24",
        ]
        return spdl.io.decode_packets(packets, filter_desc=",".join(filters))

    def load(samples: list[dict[str, bytes]]) -> tuple[torch.Tensor, torch.Tensor]:
        labels = torch.tensor([int(sample["cls"]) for sample in samples])
        pixels = spdl.io.convert_frames([frame(sample["jpg"]) for sample in samples])
        return spdl.io.to_torch(pixels), labels

    def epoch() -> Iterator[torch.Tensor]:
        builder = PipelineBuilder().add_source(_shuffled(stored())).aggregate(batch)
        builder = builder.pipe(load, concurrency=_SPDL_THREADS).add_sink()
        pipeline = builder.build(num_threads=_SPDL_THREADS)
        with pipeline.auto_stop():
            yield from sides.labels_of(pipeline)

    return epoch


def _shuffled(samples: Iterable[Any]) -> Iterator[Any]:
    buffer: list[Any] = []
    for sample in samples:
        buffer.insert(random.randint(0, len(buffer)), sample)
        if len(buffer) == sides.BUFFER:
            yield buffer.pop()
    yield from buffer

"""The fastest peers, on the work of `sides.wdsray_fused`. They come with the `peers` extra."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch

from benchmarks import data, sides


def dali(workload: str = "images", threads: int = 2) -> sides.Epoch:
    """On the CPU. It decodes only the crop, and hands over its buffers without a copy."""
    from nvidia.dali import fn, pipeline_def

    folder, batch = sides.jpegs(workload)

    @pipeline_def(batch_size=batch, num_threads=threads, device_id=None, exec_dynamic=True)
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


def spdl(workload: str = "images", threads: int = 2, mode="ffmpeg") -> sides.Epoch:
    """Its own tar parser and FFmpeg's decoder and filters, in threads."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    folder, batch = sides.jpegs(workload)

    def stored() -> Iterator[list[bytes]]:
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
        if mode == "pillow":
            return torch.from_numpy(np.stack([sides.crop(s["jpg"]) for s in samples])), labels
        pixels = spdl.io.convert_frames([frame(sample["jpg"]) for sample in samples])
        return spdl.io.to_torch(pixels), labels

    def epoch() -> Iterator[torch.Tensor]:
        builder = PipelineBuilder().add_source(_shuffled(stored())).aggregate(batch)
        pipeline = builder.pipe(load, concurrency=threads).add_sink().build(num_threads=threads)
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

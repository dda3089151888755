"""The way to the device, as far as the CPU and the meta device can show it."""

import dataclasses
from collections import UserDict

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from wdsray.loader import cuda
from wdsray.loader.tensors import Converter


def on_meta(batch):
    converter = Converter("torch", "meta", None)
    return converter.hand_over(converter.prepare(batch))


class Graph:
    """Like the batches of graph libraries: no container, and its `to` takes only a device."""

    __slots__ = ("edges", "pinned")

    def __init__(self):
        self.edges, self.pinned = torch.ones(2), False

    def to(self, device):
        self.edges = self.edges.to(device)

    def pin_memory(self):
        self.pinned = True
        return self


@dataclasses.dataclass
class Split:
    """Its `to` leaves a part on the CPU."""

    moved: object
    stays: object

    def to(self, device, non_blocking=False):
        return Split(self.moved.to(device, non_blocking=non_blocking), self.stays)


class Attributes(UserDict):
    def __getattr__(self, name):
        if name == "data" or name.startswith("__"):
            raise AttributeError(name)
        return self[name]


def test_what_has_its_own_to_moves_itself():
    batch = {"graph": Graph(), "split": [Split(np.ones(2), np.ones(3))]}
    batch = on_meta(batch | {"plain": Attributes(x=np.ones(1)), "text": np.array(["a"])})
    assert batch["graph"].edges.is_meta
    assert batch["plain"].x.is_meta
    assert [part.device.type for part in vars(batch["split"][0]).values()] == ["meta", "cpu"]
    assert batch["text"].tolist() == ["a"]


def test_what_has_its_own_pin_memory_pins_itself():
    converter = Converter("torch", None, True)
    assert not converter.prepare([Graph()])[0].pinned or torch.cuda.is_available()
    converter.pins = True
    assert converter.prepare([Graph()])[0].pinned


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False)
    moved = on_meta({"x": packed})["x"]
    assert (moved.data.is_meta, moved.sorted_indices.is_meta) == (True, True)
    assert moved.batch_sizes.tolist() == [2, 1, 1]
    same = Converter("torch", "cpu", None).prepare(packed)
    assert pad_packed_sequence(same)[1].tolist() == [1, 3]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_tensors_move_and_all_their_memory_is_recorded(layout, monkeypatch):
    sparse = torch.tensor([[0, 7], [0, 0]]).to_sparse(layout=layout)
    moved = on_meta([sparse])[0]
    assert (moved.is_meta, moved.layout) == (True, layout)

    recorded, graph = [], Graph()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, stream: recorded.append(t))
    cuda.record({"sparse": sparse, "graph": graph}, stream=None)
    *indexes, values, edges = recorded
    assert len(indexes) == (1 if layout == torch.sparse_coo else 2)
    assert (values.layout, values.tolist()) == (torch.strided, [7])
    assert edges is graph.edges

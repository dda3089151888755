"""The way to the device, as far as the CPU and the meta device can show it."""

import dataclasses
from collections import UserDict

import cloudpickle
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from wdsray.loader import cuda
from wdsray.loader.tensors import Converter
from wdsray.reader.result import BatchResult
from wdsray.workers.reading import Reader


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


class OnGpu(torch.Tensor):
    """Stands in for a CUDA tensor: it cannot be pinned, nor unpickled where there is no GPU."""

    device, is_cpu = torch.device("cuda", 0), False

    def pin_memory(self):
        raise RuntimeError("only dense CPU tensors can be pinned")

    def __reduce_ex__(self, protocol):
        return pytest.fail, ("Attempting to deserialize object on a CUDA device",)

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_what_is_on_a_gpu_already_is_not_pinned():
    converter, tensor = Converter("torch", None, True), torch.ones(2).as_subclass(OnGpu)
    converter.pins = True
    assert converter.prepare({"x": tensor})["x"] is tensor


def test_a_worker_sends_its_gpus_tensors_by_way_of_the_cpu():
    graph, reader = Graph(), Reader(None, (), (), cloudpickle.Pickler)
    graph.edges = torch.ones(2, requires_grad=True).as_subclass(OnGpu)
    batch = {"x": torch.arange(3).as_subclass(OnGpu), "graph": graph}
    [result] = reader.pack([BatchResult(batch=batch)]).results()
    for tensor, values in ((result.batch["x"], [0, 1, 2]), (result.batch["graph"].edges, [1, 1])):
        assert (type(tensor), tensor.tolist()) == (torch.Tensor, values)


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

"""Plain torchrun works with no Ray. The program that it runs is this file."""

import json
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import wdsray
from tests.train.page import run_example


def experiments(shards):
    return (
        wdsray.read(shards, readers=wdsray.Readers(concurrency=1))
        .shuffle()
        .decode()
        .batch_by("json.experiment")
    )


def evaluate(loader, rank):
    values = {}
    for batch in loader:
        rows = batch["cls"].new_full((len(batch["cls"]), 1), rank)
        values.update(zip(batch["__key__"], rows, strict=True))
    return [[key, row.item()] for key, row in wdsray.train.gather(loader, values).items()]


def program(folder):
    import torch
    import torch.distributed as dist

    shards, found = f"{folder}/shards", {"keys": [], "totals": [], "errors": []}

    def step(batch):
        total = torch.tensor(len(batch["png"]))
        dist.all_reduce(total)  # Hangs unless the ranks keep in step.
        found["keys"].append(batch["__key__"])
        found["totals"].append(total.item())

    names = run_example("torchrun", train=experiments(shards), device="cpu", step=step)
    rank = dist.get_rank()
    names["loader"].close()

    for tail in ("pad", "uneven"):
        found[tail] = evaluate(experiments(shards).loader(tail=tail, local=True), rank)
    shared = experiments(shards).loader(rank=0, world_size=1, local=True)
    found["alone"] = evaluate(shared, rank) if rank else None  # It must wait for no other rank.

    def from_environment(frame):
        return [[int(os.environ["RANK"])], [5]]

    def from_torch(frame):
        sampler = torch.utils.data.DistributedSampler(range(len(frame)))
        return torch.utils.data.BatchSampler(sampler, 4, drop_last=False)

    for sampler in ([[rank], [5]], from_environment, from_torch):
        try:
            wdsray.read(shards).batch_with(sampler).loader()
            found["errors"].append(None)
        except wdsray.WdsrayError as error:
            found["errors"].append("".join(traceback.format_exception_only(error)))
        dist.barrier()
    assert "ray" not in sys.modules
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def test_two_ranks_share_the_plan_gather_values_and_refuse_a_sampler_that_knows_its_rank(tmp_path):
    from tests.support.datasets import screen, write_shards

    batches = experiments(write_shards(tmp_path / "shards", screen(), 3))
    plans = [list(batches.plan(epoch).groupby("batch")["__key__"].agg(list)) for epoch in (0, 1)]
    padded = [keys for plan in plans for keys in [*plan, plan[0]]]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    command = [sys.executable, "-m", "torch.distributed.run", *options, __file__, str(tmp_path)]
    with subprocess.Popen(command) as torchrun:
        try:
            assert torchrun.wait(200) == 0
        finally:
            torchrun.terminate()  # Unlike a kill, this lets it end its ranks.

    totals = [len(a) + len(b) for a, b in zip(padded[::2], padded[1::2], strict=True)]
    for rank in (0, 1):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["keys"] == padded[rank::2]
        assert found["totals"] == totals
        owners = [[key, number % 2] for number, keys in enumerate(plans[0]) for key in keys]
        assert found["pad"] == found["uneven"] == owners
        assert rank == 0 or found["alone"] == [[key, 1] for key, _ in owners]
        holding, *asking = found["errors"]
        assert rank == 0 or "rank 1 and rank 0 got different ones" in holding
        assert ["which has no rank" in error for error in asking] == [True, True]


if __name__ == "__main__":
    program(sys.argv[1])

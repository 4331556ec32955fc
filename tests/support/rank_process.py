"""One rank of a small model in a process of its own, on its own GPU if there are enough."""

import os
import time

import torch
from harness.sharding import caches_of, trace_shard
from models import make_model
from rig import Rig
from torch import distributed

from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.peers import GroupPeers

# On a GPU this is longer than 2^26 polls take, so only a wait by the clock lasts that long.
LATE_SECONDS = {"cpu": 1, "cuda": 25}


def run_rank(rank, device, store):
    """Returns the last logits, and the worst error."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", f"file://{store}", rank=rank.index, world_size=rank.count
    )
    if device == "cuda":
        torch.cuda.set_device(rank.index % torch.cuda.device_count())
    model = make_model("qwen3", device)
    decoder, peers = Decoder(trace_shard(model, rank)), GroupPeers(None)
    decoder.connect(peers)
    bind = decoder.bind
    decoder.bind = lambda caches, inputs: bind(caches_of(rank, caches), inputs)
    rig, errors = Rig(model, decoder=decoder).start([30, 5], steps=4), []
    peers.gather(None)
    for step in range(3):
        time.sleep(LATE_SECONDS[device] * (step == rank.index == 1))
        errors.append(rig.error(outputs := rig.step()))
        rig.advance()
    peers.gather(None)  # a rank's memory must outlast its peer's steps
    return outputs.logits.tolist(), max(errors)

"""Train a small network. Stop it or kill it at any time: the same command goes on, and ends with the same weights.

python example.py
distckpt run --standalone --nproc-per-node 2 --max-restarts 10 example.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import distckpt

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
if dist.is_torchelastic_launched():
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

torch.manual_seed(0)
features = torch.randn(1200, 8)
labels = features.sum(dim=1, keepdim=True)
loader = distckpt.ResumableLoader(torch.utils.data.TensorDataset(features[:1000], labels[:1000]), batch_size=16)

network = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)).to(device)
model = DistributedDataParallel(network) if dist.is_initialized() else network
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=100)


@torch.no_grad()
def validation_loss() -> float:
    network.eval()
    loss = mse_loss(network(features[1000:].to(device)), labels[1000:].to(device))
    network.train()
    return loss.item()


state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
keep = distckpt.Keep(last=3, best=1, metric="val_loss", mode="min")
with distckpt.CheckpointManager("checkpoints", state, every=50, snapshot_every=1, keep=keep) as manager:
    step = manager.resume()
    for _ in range(loader.epoch, 5):
        for inputs, targets in loader:
            mse_loss(model(inputs.to(device)), targets.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            step += 1

            metrics = {"val_loss": validation_loss()} if manager.should_save(step) else None
            manager.maybe_save(step, metrics=metrics)

print(f"Validation loss after step {step}: {validation_loss():.6f}")
if dist.is_initialized():
    dist.destroy_process_group()

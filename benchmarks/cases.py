"""What is measured: each case is a state, and the contenders that run on it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Case:
    title: str
    contenders: tuple[str, ...] = ("distckpt",)
    kind: str = "saves"  # or "training" or "idle"; see trials.py
    resumes: tuple[str, ...] = ("resume",)  # also "broadcast" (only rank 0 has the files), "reshard" (half the ranks)
    layout: str = "ddp"  # or "plain" or "fsdp"
    gpt: str = "gpt2"
    depth: int = 1  # multiplies the GPT's layers
    width: int = 1  # multiplies its width
    lora: bool = False
    parameters: int = 0  # if set, a ParameterList of this length takes the place of the GPT
    elements: int = 0
    integers: int = 0  # if set, the state also has a list of this many ints, as a sampler keeps its order
    s3: bool = False
    repeats: int = 3  # samples of a save, where no target asks for more
    resume_repeats: int = 2

    def tiny(self) -> "Case":
        """The same case with a state of kilobytes, to check the harness."""
        elements, integers = max(8, self.elements // 10_000), self.integers // 10_000
        return replace(self, gpt="tiny", parameters=self.parameters // 50, elements=elements, integers=integers)


DCP = ("dcp-default", "dcp-tuned", "dcp-process")
PEERS = ("torch.save", *DCP, "torchsnapshot", "torch_checkpointing")
SLOW = (*PEERS, "dcp-overlap")  # these get half the repeats
WITH_DCP = ("distckpt", "dcp-tuned")

CASES = {
    "gpt2": Case(
        "GPT-2 124M with AdamW under DDP",
        ("floor", "distckpt", "distckpt-overlap", "floor-copies", "distckpt-copies", *SLOW),
        resumes=("resume", "broadcast"),
        repeats=4,
    ),
    "training": Case(
        "Training GPT-2 124M with and without saves",
        ("floor", "distckpt", "distckpt-overlap", "torch.save", *DCP, "dcp-overlap"),  # not torchsnapshot: see peers.py
        "training",
        repeats=5,
    ),
    "unwrapped": Case("GPT-2 124M without its DDP wrapper", WITH_DCP, layout="plain", resume_repeats=1),
    "fsdp": Case(
        "GPT-2 124M under FSDP2", ("floor", *WITH_DCP), resumes=("resume", "reshard"), layout="fsdp", resume_repeats=1
    ),
    "tensors-2k": Case("2,000 small tensors", parameters=500, elements=2048),
    "tensors-20k": Case(
        "20,000 small tensors", (*WITH_DCP, "torch.save", "torchsnapshot"), parameters=5000, elements=2048
    ),
    "ints": Case("A list of 5 million ints", ("distckpt", "torch.save"), gpt="tiny", integers=5_000_000),
    "bytes-500mb": Case("0.5 GB in large tensors", parameters=50, elements=833_280),
    "bytes-5gb": Case("5 GB in large tensors", parameters=50, elements=8_332_800, repeats=2, resume_repeats=1),
    "lora-12": Case(
        "LoRA on a frozen GPT-2 of 12 layers", ("floor", "distckpt"), lora=True, repeats=7, resume_repeats=1
    ),
    "lora-wide": Case("As large a LoRA on twice the width", lora=True, width=2, repeats=7, resume_repeats=1),
    "lora-48": Case("The same LoRA on 48 layers", lora=True, depth=4, repeats=7, resume_repeats=1),
    "maybe-save": Case("Calls of maybe_save that do not save", kind="idle", resumes=(), gpt="tiny"),
    "s3": Case("GPT-2 124M with AdamW on S3", ("plain-transfer", "distckpt"), s3=True, repeats=2, resume_repeats=1),
}

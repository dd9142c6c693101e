"""A small job on the real DeepSpeed, over gloo, and its whole state by DeepSpeed's own means."""

import logging
import os
from types import SimpleNamespace

import cpuinfo
import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import cpu_adam, fused_adam
from deepspeed.utils import logger, safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

logger.setLevel(logging.ERROR)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles an all-reduce of its own
type(get_accelerator()).is_fp16_supported = lambda _: True  # it asks for a CPU that is fast at it


class AdamKernels:
    """AdamW in torch, in place of the kernels that DeepSpeed would compile. Its optimizers' own code runs as it is."""

    create_adam = destroy_adam = adam_copy_supported = adam_grad_scale_supported = staticmethod(lambda *_: False)

    @staticmethod
    def adam_update(_id, count, lr, beta1, beta2, eps, decay, _corrects, weight, gradient, mean, square):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        weight.mul_(1 - lr * decay).addcdiv_(
            mean / (1 - beta1**count), (square / (1 - beta2**count)).sqrt() + eps, value=-lr
        )

    @classmethod
    def multi_tensor_adam(cls, _chunk, _flag, tensors, lr, beta1, beta2, eps, count, _mode, corrects, decay):
        for gradient, weight, mean, square in zip(*tensors, strict=True):
            cls.adam_update(0, count, lr, beta1, beta2, eps, decay, corrects, weight, gradient, mean, square)


cpu_adam.CPUAdamBuilder = fused_adam.FusedAdamBuilder = lambda: SimpleNamespace(load=AdamKernels)
cpuinfo.get_cpu_info = dict  # DeepSpeedCPUAdam asks for the vendor, which takes a second each time


def join():
    """Call it on each rank, before DeepSpeed is used."""
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


class Net(nn.Module):
    """It has tied weights, a frozen layer, a parameter of one element, a buffer and dropout."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(37, 11)
        self.frozen = nn.Linear(11, 11).requires_grad_(False)
        self.mlp = nn.Sequential(nn.Linear(11, 29), nn.GELU(), nn.Dropout(0.1), nn.Linear(29, 11), nn.LayerNorm(11))
        self.gain = nn.Parameter(torch.ones(1))
        self.head = nn.Linear(11, 37, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, tokens):
        self.calls += 1
        logits = self.head(self.mlp(self.frozen(self.embedding(tokens))) * self.gain)
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1, 1).flatten())


def config_of(name, **more):
    """`name` is z<stage>-<fp32|bf16|fp16>, and then any of -offload, -rr, -fp32grads and -gas<N>."""
    stage, dtype, *flags = name.split("-")
    zero = {
        "stage": int(stage[1]),
        "stage3_param_persistence_threshold": 20,
        "sub_group_size": 200,
        "round_robin_gradients": "rr" in flags,
        "reduce_bucket_size": 10000,
        "allgather_bucket_size": 10000,
    }
    if "offload" in flags:
        zero["offload_optimizer"] = {"device": "cpu"}
    if "offload" in flags and stage == "z3":
        zero["offload_param"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": next((int(flag[3:]) for flag in flags if flag.startswith("gas")), 1),
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": dtype == "bf16"},
        "fp16": {"enabled": dtype == "fp16", "initial_scale_power": 15, "loss_scale_window": 2, "hysteresis": 1},
        "data_types": {"grad_accum_dtype": "fp32" if "fp32grads" in flags else None},
    } | more


def groups_of(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_matrix = {parameter: len(getattr(parameter, "ds_shape", parameter.shape)) > 1 for parameter in trained}
    return [
        {"params": [parameter for parameter in trained if is_matrix[parameter]]},
        {"params": [parameter for parameter in trained if not is_matrix[parameter]], "weight_decay": 0.0},
    ]


def schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)


def build(name, seed=0, *, model=Net, optimizer=torch.optim.AdamW, lr=1e-2, **more):
    """An engine. For `name` see `config_of`; the flag -init is for `zero.Init`, and -fused for FusedAdam's wrapper."""
    join()
    config = config_of(name, **more)
    torch.manual_seed(seed)
    with deepspeed.zero.Init(config_dict_or_path=config, enabled="init" in name.split("-")):
        module = model()
    # The engine wraps an optimizer of that class in a way of its own.
    deepspeed.runtime.engine.FusedAdam = optimizer if "fused" in name.split("-") else deepspeed.ops.adam.FusedAdam
    inner = optimizer(groups_of(module), lr=lr)
    scheduler = None if "scheduler" in config else schedule(inner)
    engine = deepspeed.initialize(model=module, optimizer=inner, lr_scheduler=scheduler, config=config)[0]
    torch.manual_seed(100 + 10 * seed + dist.get_rank())
    return engine


def step(engine):
    """One micro-batch. Returns its loss."""
    loss = engine(torch.randint(37, (4, 6)))
    engine.backward(loss)
    engine.step()
    return loss.item()


def working_weights(engine):
    """Those that the forward pass uses, whole, and the buffers."""
    weights = {name: buffer.clone() for name, buffer in engine.module.named_buffers()}
    for name, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            weights[name] = parameter.detach().clone()
    return weights


def whole_state(engine):
    """Adam's master weights and moments under ZeRO 1 to 3, as `<name>`, `<name>/exp_avg` and `<name>/exp_avg_sq`.

    DeepSpeed's accessors are wrong under `round_robin_gradients`.
    """
    if engine.zero_optimization_stage() < 3:  # by itself it links the moments only in a step
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    state = working_weights(engine)
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            state[name] = safe_get_full_fp32_param(parameter).detach().clone()
            for key in ("exp_avg", "exp_avg_sq"):
                state[f"{name}/{key}"] = safe_get_full_optimizer_state(parameter, key).clone()
    return state

"""For the demo: train.py, in which SIGUSR2 turns one gradient of the next step into NaN, as a faulty GPU might."""

import math
import signal
import threading

import train
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

asked = threading.Event()


def spoil_a_gradient(optimizer: Optimizer, *_: object) -> None:
    if asked.is_set():
        optimizer.param_groups[0]["params"][0].grad.fill_(math.nan)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR2, lambda *_: asked.set())
    register_optimizer_step_pre_hook(spoil_a_gradient)
    train.main()

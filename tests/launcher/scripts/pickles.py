"""Records a pickle that goes into each key of torch.compile's cache. The first attempt fails."""

import pickle
import sys

import torch
from records import FORKED, RESTARTS, record

record(f"pickle-{RESTARTS}", [FORKED, pickle.dumps(torch.contiguous_format).hex()])
sys.exit(RESTARTS == 0)

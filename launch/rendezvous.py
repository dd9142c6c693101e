"""Host torchrun's rendezvous on a machine that does no training, so that any training node may be lost.

It has no authentication, and torchrun unpickles what it holds: listen on a trusted network only.
"""

import argparse
import os
import signal
import socket
import sys
from functools import partial

from torch.distributed import TCPStore


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="the address to listen on")
    parser.add_argument("--port", type=int, default=29400, help="0 takes a free one")
    args = parser.parse_args()

    # As a container's first process, it would ignore a SIGTERM for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Left to itself, TCPStore listens on every address.
    listener = socket.create_server((args.address, args.port))
    port = listener.getsockname()[1]
    serve = partial(TCPStore, args.address, port, is_master=True, wait_for_workers=False)
    try:
        store = serve(master_listen_fd=os.dup(listener.fileno()))
    except NotImplementedError:  # in torch 2.7, only the older server takes a socket
        store = serve(master_listen_fd=os.dup(listener.fileno()), use_libuv=False)
    print(f"{args.address}:{store.port}", flush=True)
    while True:
        signal.pause()


if __name__ == "__main__":
    main()

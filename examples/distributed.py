"""Fit one Gaussian to a table whose rows are spread over two processes.

Without arguments, this starts both processes on this machine.
"""

import socket
import subprocess
import sys

import jax
import numpy as np

import jaxcond as jc

PROCESSES, ROWS = 2, 2000


def load_rows(process):
    """Stand in for reading this process's part of the data."""
    rng = np.random.default_rng(process)
    rows = rng.multivariate_normal([1, 2, 3], [[2, 1, 0], [1, 2, 1], [0, 1, 2]], ROWS)
    return np.where(rng.random(rows.shape) < 0.2, np.nan, rows)


def work(address, process):
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(
        address,
        PROCESSES,
        process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    table = jax.make_array_from_process_local_data(
        jax.NamedSharding(mesh, jax.P("rows")), load_rows(process)
    )
    fit = jc.fit_gaussian(table)
    if process == 0:
        print(f"log-likelihood {fit.log_likelihood:.6f}, mean {fit.model.mean.round(6).tolist()}")


def launch():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, __file__, address, str(n)]) for n in range(PROCESSES)
    ]
    try:
        sys.exit(max(abs(worker.wait(timeout=300)) for worker in workers))
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else launch()

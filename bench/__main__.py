"""Run benchmarks: `python -m bench [job ...]`."""

import argparse
import os
import sys

# These pin OpenBLAS to slower code, and it reads them when it is loaded.
for variable in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(variable, None)
# Otherwise the CUDA plugin looks for a card's libraries, and does not load without them.
if "census" in sys.argv:
    os.environ["JAX_PLATFORMS"] = "cpu"


def main():
    import jax
    import numpy as np

    import jaxcond as jc
    from bench import (
        accuracy,
        algebra,
        census,
        conditioning,
        large,
        line_search,
        missing,
        processes,
        programs,
    )
    from bench.harness import HEADER, Settings

    modules = conditioning, algebra, missing, processes, large, programs, line_search
    jobs = {job.__name__: job for module in modules for job in module.JOBS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"census, or any of: accuracy, {', '.join(jobs)}")
    parser.add_argument("--dtype", nargs="+", choices=["float64", "float32"])
    parser.add_argument("--small", action="store_true", help="tiny sizes, as a smoke test")
    parser.add_argument("--accelerator", action="store_true", help="the checks for a GPU or TPU")
    options = parser.parse_args()

    jax.config.update("jax_default_matmul_precision", "highest")  # the peers do the same work
    if options.jobs == ["census"]:
        census.report(options.small)
        return
    platform = jax.default_backend()
    scale, names, dtypes = "cpu", ["accuracy", *jobs], ["float64"]
    if options.accelerator:
        scale = "small" if platform == "cpu" else "accelerator"
        names = ["accuracy", "bandwidth", "condition", "gradient", "impute", "likelihood", "series"]
        dtypes = ["float32"] if platform == "tpu" else ["float32", "float64"]
    for dtype in options.dtype or dtypes:
        jax.config.update("jax_enable_x64", dtype == "float64")
        settings = Settings(getattr(np, dtype), "small" if options.small else scale)
        device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
        print(f"\n{device}; JAX {jax.__version__}; Python {sys.version.split()[0]}; {dtype}\n")
        if "accuracy" in (options.jobs or names):
            accuracy.report(settings)
        print(HEADER)
        for name in options.jobs or names:
            if name != "accuracy":
                with jc.working_dtype(dtype):  # the peers compute in this dtype too
                    jobs[name](settings)
                jax.clear_caches()


main()

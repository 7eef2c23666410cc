"""Work on several threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import jax

from optax_rprop._support.settings import without_debugging


def run_all(jobs: Sequence[Callable[[], None]], on_error: Callable[[], None]) -> None:
    """Runs the first job here and each other on a thread. `on_error` must make them end."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run(job: Callable[[], None]) -> None:
        try:
            with without_debugging(x64), jax.default_device(device):
                job()
        except BaseException:
            on_error()
            raise

    with ThreadPoolExecutor(len(jobs)) as pool:
        others = [pool.submit(run, job) for job in jobs[1:]]
        run(jobs[0])
        while wait(others, 0.1).not_done:  # briefly: on Windows, Ctrl-C does not end a wait
            pass
    for other in others:
        other.result()

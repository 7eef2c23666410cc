"""How much memory one request may take."""

from optax_rprop._support import devices

_SHARE = 0.25  # the rest is for XLA's copies, the data and the user


def budget() -> float:
    """In bytes, on one device."""
    return _SHARE * devices.get_memory_limit()


def check_fits(what: str, size: float, advice: str) -> None:
    if size > budget():
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB in all, and the limit is "
            f"{budget() / 1e9:,.1f} GB, a quarter of the memory that this process may use "
            f"on the device. {advice}"
        )

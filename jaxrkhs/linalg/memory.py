"""How much of the device's memory a block takes."""

from ..core.devices import default_device
from ..core.memory import LEAST_DEVICE_BYTES, device_size


def block_entries() -> int:
    """Entries in a block: few enough for a CPU's cache; on an accelerator, about 1% of its memory."""
    if (device := default_device()).platform == "cpu":
        return 5 * 2**19
    return min(max((device_size(device) or LEAST_DEVICE_BYTES) // 400, 2**22), 2**28)

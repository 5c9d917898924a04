"""The compiled module; its source is in python/."""

from typing import Any

cpu: Any
gpu: Any

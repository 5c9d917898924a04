"""AWQ's GEMM layout: codes and zeros packed along N, in an interleaved order."""

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.int32_words import nibbles_of
from ck_bquant.checkpoints.readers import base
from ck_bquant.checkpoints.readers.base import Config, Reader, Shape, Weight, require
from ck_bquant.packing import grid_shape


class Awq(Reader):
    parts = ("qweight", "qzeros", "scales")

    def __init__(self, config: Config) -> None:
        require("AWQ's bits", config.get("bits", config.get("w_bit", 4)), (4,))
        for key in ("version", "format"):
            require(f"AWQ's {key}", str(config.get(key) or "gemm").lower(), ("gemm",))
        if "llm" in str(config.get("backend")).lower():
            raise ValueError(f"AWQ's backend is {config['backend']!r}, which is not supported; expected 'autoawq'")
        self._block = base.group_block("AWQ's group_size", config.get("group_size", config.get("q_group_size", 128)))

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        n, k = base.matrix_shape(stored, shape)
        groups = grid_shape(shape, self._block)[1]
        codes = nibbles_of(stored.words("qweight", k, n / 8), n, awq_order=True)
        zeros = nibbles_of(stored.words("qzeros", groups, n / 8), n, awq_order=True)
        return Weight(base.int4_weight(codes.T, stored.scales("scales", (groups, n)).T, zeros.T, self._block))

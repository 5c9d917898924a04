"""One reader for each checkpoint format."""

from collections.abc import Callable
from typing import cast

from ck_bquant.checkpoints.readers.auto_round import AutoRound
from ck_bquant.checkpoints.readers.awq import Awq
from ck_bquant.checkpoints.readers.base import Reader, require
from ck_bquant.checkpoints.readers.bitsandbytes import BitsAndBytes
from ck_bquant.checkpoints.readers.compressed_tensors import CompressedTensors
from ck_bquant.checkpoints.readers.fp8 import Fp8
from ck_bquant.checkpoints.readers.gptq import Gptq
from ck_bquant.checkpoints.readers.modelopt import ModelOpt, flattened
from ck_bquant.checkpoints.readers.mxfp4 import Mxfp4
from ck_bquant.checkpoints.readers.quark import Quark
from ck_bquant.checkpoints.readers.sections import Config

READERS: dict[str, Callable[[Config], Reader]] = {
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "quark": Quark,
}


def reader_for(config: Config) -> Reader:
    """The reader for a checkpoint's `quantization_config`."""
    method = flattened(config).get("quant_method")
    require("the checkpoint's quant_method", method, READERS)
    return READERS[cast(str, method)](config)

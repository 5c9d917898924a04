"""Checks one level of a quantization_config against the keys that its reader knows."""

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    model_validator,
)

from ck_bquant.checkpoints.errors import UnsupportedError

Config = Mapping[str, Any]
ROOT = "quantization_config"
_UNSUPPORTED = ("none_required", "literal_error")  # among pydantic's types of error

# Whoever wrote them, keys with these words say where a checkpoint came from or how it was calibrated.
_HISTORY = re.compile(
    r"(^|_)(versions?|datasets?|n?samples|seed|seqlen|seq_len|seq_length|batch|damp|dampening|iters|epochs|lr"
    r"|learning_rate|observer|tokenizer|meta|metadata|comments?|notes?|description|producer|provider|tool|library|by"
    r"|authors?|license|created|date|time|timestamp|commit|revision|ur[il]|path|(base|source)_model|model_name)(_|$)"
)
# The version of a layout may well matter.
_LAYOUT = re.compile(r"(^|_)(format|layout|pack(ing|ed)?|rotations?|transforms?|adapters?|lora|scales?|zeros?)(_|$)")


def _group_size(size: int) -> int:
    if not 0 < size < 2**31 and size != -1:
        raise ValueError("expected a positive 32-bit integer, or -1 for a whole axis")
    return size


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Flag = Annotated[StrictBool, BeforeValidator(lambda v: bool(v) if type(v) is int and v in (0, 1) else v)]
GroupSize = Annotated[StrictInt, AfterValidator(_group_size)]
BlockSize = Annotated[list[GroupSize], Field(min_length=2, max_length=2)]
Names = list[str] | None
Off = Annotated[None, BeforeValidator(lambda value: value or None)]
"""An option that is not supported, and that writers fill in with null, false or nothing."""


class Section(BaseModel):
    """The fields are the keys that bear on the arithmetic. Any other must be known to be harmless."""

    model_config = ConfigDict(extra="forbid", defer_build=True)
    harmless: ClassVar[Collection[str]] = ()
    synonyms: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def parse(cls, given: object, where: str = ROOT) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise (UnsupportedError if first["type"] in _UNSUPPORTED else ValueError)(_message(where, first)) from None

    @model_validator(mode="before")
    @classmethod
    def _keys_that_matter(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            raise ValueError("expected a JSON object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        kept: dict[str, object] = {}
        for key, value in given.items():
            name = cls.synonyms.get(key, key)
            if name in kept and kept[name] != value:
                raise ValueError(f"expected {name} and its other spelling to agree")
            if name in known or not cls._is_harmless(str(key), value):
                kept[name] = value
        return kept

    @classmethod
    def _is_harmless(cls, key: str, value: object) -> bool:
        is_unset = value in (None, {}, []) or (value is False and key.startswith(("use_", "enable_")))
        is_history = key.startswith("_") or "calib" in key or (_HISTORY.search(key) and not _LAYOUT.search(key))
        return is_unset or key in cls.harmless or bool(is_history)


class Root(Section):
    quant_method: str
    # Which layers are quantized is read from the tensors.
    modules_to_not_convert: Names = None


def _message(where: str, error: Any) -> str:
    path = ".".join((where, *map(str, error["loc"])))
    found = f"{path} is {reprlib.repr(error['input'])}"
    match error["type"]:
        case "missing":
            return f"the checkpoint lacks {path}"
        case "extra_forbidden":
            return (
                f"{found}, which is not known and could change the results; if it does not, remove it from the config"
            )
        case "none_required":
            return f"{found}, which is not supported"
        case "literal_error":
            return f"{found}, which is not supported; expected {error['ctx']['expected']}"
        case "value_error":
            return f"{found}; {error['ctx']['error']}"
    return f"{found}; {error['msg'].replace('Input should be', 'expected')}"

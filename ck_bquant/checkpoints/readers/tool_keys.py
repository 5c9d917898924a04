"""Keys that GPTQModel, auto-round and transformers write under several values of quant_method."""

from typing import Annotated, Any, Literal, Self

from pydantic import StrictInt

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers.base import matches, refuse_if_set
from ck_bquant.checkpoints.readers.sections import ROOT, AnyCase, Config, Flag, Names, Off, Root, Section

_CALIBRATION = """
    act_group_aware amp batch_size cache_block_outputs enable_alg_ext enable_full_range enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input fallback foem gptaq gradient_accumulate_steps hessian
    low_gpu_mem_usage model_file_base_name model_free module_name_preceding_first_block mse offload_to_disk
    pad_token_id percdamp sampler smooth smoother static_groups train_bs true_sequential use_quant_input v2 v2_alpha
    disable_opt_rtn
"""
_CHOICE_OF_KERNELS = """
    dequantize device disable_exllama disable_exllamav2 do_fuse exllama_config fuse_max_seq_len max_input_length
    modules_to_fuse pack_impl use_cuda_fp16 use_exllama use_exllama_v2 use_marlin use_triton
"""
_SHOWN_BY_THE_TENSORS = """
    block_name_to_quantize inside_layer_modules lm_head modules_in_block_to_quantize outside_layer_modules
    quant_block_list quant_lm_head scale_dtype supported_types to_quant_block_names
"""
# Attention and its cache stay in the model's dtype.
_ATTENTION = "static_attention_dtype static_attention_granularity static_kv_dtype static_kv_granularity"


class _DenseLayer(Section):
    harmless = ("data_type", "group_size", "sym", "act_data_type", "act_dynamic", "act_group_size", "act_sym")
    bits: Literal[16, 32]
    act_bits: Literal[16, 32] | None = None


class ToolKeys(Root):
    harmless = tuple(f"{_CALIBRATION} {_CHOICE_OF_KERNELS} {_SHOWN_BY_THE_TENSORS} {_ATTENTION}".split())
    sym: Flag | None = True
    desc_act: Flag | None = False

    # GPTQModel
    dynamic: dict[str, dict[str, Any] | Literal[False]] | None = None
    pack_dtype: Annotated[Literal["int32"], AnyCase] = "int32"
    activation: Any = None
    adapter: Off = None
    rotation: Off = None  # it is undone on the input of each down_proj

    # auto-round
    act_bits: StrictInt | None = None
    act_data_type: str | None = None
    act_dynamic: Flag | None = None
    act_group_size: StrictInt | None = None
    act_sym: Flag | None = None
    extra_config: dict[str, _DenseLayer] | None = None
    super_bits: Off = None
    super_group_size: Off = None

    def for_layer(self, stored: Stored) -> Self:
        """`dynamic` maps patterns to overrides, and the first match wins. "-:" marks layers that stay dense."""
        for pattern, overrides in (self.dynamic or {}).items():
            if not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), stored):
                given = {
                    self.synonyms.get(key, key): each for key, each in (overrides or {}).items() if each is not None
                }
                inherited: Config = self.model_dump(exclude_unset=True, exclude={"dynamic"}, by_alias=True)
                return self.parse({**inherited, **given}, f"{ROOT}.dynamic.{pattern}")
        return self

    def leaves_dense(self, stored: Stored, also: Names = None) -> bool:
        """By the config. Where a layer has tensors, they decide."""
        modules = (*(self.modules_to_not_convert or ()), *(also or ()), *(self.extra_config or ()))
        patterns = (pattern.removeprefix("-:") for pattern in self.dynamic or () if pattern.startswith("-:"))
        is_listed = any(f".{module}." in f".{name}." for module in modules for name in stored.names)
        return is_listed or any(matches(pattern, stored) for pattern in patterns)

    def refuse_quantized_inputs(self) -> None:
        refuse_if_set(f"{ROOT}.activation", self.activation)
        if (self.act_bits or 16) < 16:
            refuse_if_set(f"{ROOT}.act_bits", self.act_bits)


IntegerType = Annotated[Literal["int", "int_sym", "int_asym", "<class 'int'>"], AnyCase]

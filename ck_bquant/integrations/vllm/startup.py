"""One model's loading in one process: how its layers are built, and what follows once the last is done."""

import functools
import hashlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from vllm.distributed import get_pp_group

from ck_bquant.base.native import extension
from ck_bquant.checkpoints.layers import Builder
from ck_bquant.checkpoints.readers.base import Reader
from ck_bquant.checkpoints.readers.dense import Dense
from ck_bquant.integrations.vllm.dummy import Dummy
from ck_bquant.integrations.vllm.fusion.compile_pass import add_fusions
from ck_bquant.integrations.vllm.options import checked_options, refuse_modes
from ck_bquant.integrations.vllm.warmup import logger, warm_up
from ck_bquant.nn.recipe import quantized_weights
from ck_bquant.scheme import Scheme

GRAPH_KEY = "ck_bquant_graph_key"
"""In additional_config, which vLLM hashes to find a compiled graph. A graph that it finds is not checked again."""


class Startup:
    """`config` is the VllmConfig, and `reader` is None for a dense checkpoint."""

    def __init__(self, config: Any, reader: Reader | None) -> None:
        refuse_modes(config)
        self.recipe, a_quant, self.head_scheme, fuses = checked_options(config.additional_config, reader is not None)
        if fuses:
            add_fusions(config, _installed_code())
        self.dummy = Dummy(reader or Dense()) if config.load_config.load_format == "dummy" else None
        self.builder = Builder(self.dummy or reader or Dense(), a_quant)
        self.device = torch.device(config.load_config.device or config.device_config.device)
        self.heads: list[bool] = []
        """For each layer that may be the head, whether it is one for certain."""
        self.tied_table: Any = None
        """Quantized embeddings that are the head too."""
        self._config = config
        self._waiting: WeakSet[torch.nn.Module] = WeakSet()  # a model may make a layer and drop it
        self._by_top_k: dict[int | None, torch.nn.ModuleList] = defaultdict(torch.nn.ModuleList)
        self._ours: Counter[str] = Counter()
        self._theirs: Counter[str] = Counter()
        self._names: list[str] = []
        self._has_finished = False

    def scheme_for(self, *names: str) -> Scheme | None:
        """For one weight of a dense checkpoint."""
        self._names += names
        return self.recipe.scheme_for(names) if self.recipe else None

    def may_be_head(self, layer: Any) -> bool:
        """Of a table of embeddings."""
        model = self._config.model_config
        is_tied = any(getattr(each, "tie_word_embeddings", False) for each in (model.hf_config, model.hf_text_config))
        return is_tied and layer.org_vocab_size == model.get_vocab_size() and get_pp_group().is_last_rank

    def expect(self, layer: torch.nn.Module) -> None:
        self._waiting.add(layer)

    def took(
        self, layer: torch.nn.Module, name: str, built: torch.nn.Module, kind: str, top_k: int | None = None
    ) -> None:
        weights = [weight for module in built.modules() for weight in quantized_weights(module).values()]
        self._ours[f"{weights[0].element} {kind}"] += 1
        self._by_top_k[top_k].append(built)
        schemes = [getattr(module, "a_quant", None) for module in built.modules()]
        buffers = [(key, buffer.shape, buffer.stride(), buffer.dtype) for key, buffer in built.named_buffers()]
        self._add_to_graph_key(name, built, weights, [weight.shuffle for weight in weights], schemes, buffers)
        self._done_with(layer)

    def left(self, layer: torch.nn.Module, name: str, method: object, reason: str) -> None:
        """Notes a layer that runs on vLLM's own `method`."""
        logger.debug("%s runs on %s: %s", name, type(method).__name__, reason)
        self._theirs[f"{name.rpartition('.')[2] or type(layer).__name__} on {type(method).__name__}"] += 1
        self._add_to_graph_key(name, type(method).__name__)
        self._done_with(layer)

    def watch(self, method: Any) -> None:
        """Has one of vLLM's methods say when loading is over, in case no layer is ours."""
        process = method.process_weights_after_loading

        def process_and_finish(layer: torch.nn.Module) -> None:
            process(layer)
            if not (self._waiting or self._has_finished):
                self._finish()

        method.process_weights_after_loading = process_and_finish

    def _add_to_graph_key(self, *facts: object) -> None:
        factors = self._config.additional_config
        text = repr((factors.get(GRAPH_KEY), _installed_code(), facts))
        factors[GRAPH_KEY] = hashlib.sha256(text.encode()).hexdigest()

    def _done_with(self, layer: torch.nn.Module) -> None:
        if layer in self._waiting:
            self._waiting.remove(layer)
            if not self._waiting:
                self._finish()

    def _finish(self) -> None:
        self._has_finished = True
        if self.dummy:
            self.dummy.made.clear()
        is_whole = self._config.parallel_config.pipeline_parallel_size == 1
        if self.recipe and is_whole and (unused := self.recipe.unused(self._names)):
            raise ValueError(f"additional_config has the patterns {unused}; expected each to match a layer")
        if self.head_scheme and not self.heads and get_pp_group().is_last_rank:
            raise ValueError("additional_config has a head; expected none, as vLLM offers us none of this model")
        logger.info("ck_bquant runs %s. vLLM runs %s.", _listed(self._ours), _listed(self._theirs))
        warm_up(self._by_top_k, self._config.scheduler_config.max_num_batched_tokens)
        self._by_top_k.clear()


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {what}" for what, count in counts.items()) or "no layer of these kinds"


@functools.cache
def _installed_code() -> str:
    """A version number would miss a build from other sources. Kernels are chosen inside the custom ops."""
    digest = hashlib.sha256()
    for path in (*sorted(Path(__file__).parents[2].rglob("*.py")), Path(str(extension.__file__))):
        digest.update(path.read_bytes())
    return digest.hexdigest()

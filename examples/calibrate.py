"""Has llm-compressor calibrate four-bit weights by GPTQ, and loads the checkpoint that it writes.

pip install llmcompressor
python examples/calibrate.py HuggingFaceTB/SmolLM2-135M-Instruct FOLDER [TEXT_FILE]

Give it text like that which the model will see. The default is a part of the Python Library Reference.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier

import ck_bquant as ck

WINDOW, WINDOWS = 512, 16
INT4_G32 = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}

source, folder, *files = sys.argv[1:]
texts = [Path(file).read_text("utf-8") for file in files] or [topics["formatstrings"], topics["string-methods"]]
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
tokens = torch.tensor(tokenizer(" ".join(" ".join(texts).split()), verbose=False).input_ids)
windows = tokens.split(WINDOW)[:WINDOWS]
samples = datasets.Dataset.from_list([{"input_ids": ids.tolist(), "attention_mask": [1] * len(ids)} for ids in windows])

model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
recipe = GPTQModifier(config_groups={"layers": {"targets": ["Linear"], "weights": INT4_G32}}, ignore=["lm_head"])
oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=samples, shuffle_calibration_samples=False)
model.save_pretrained(folder, save_compressed=True)
tokenizer.save_pretrained(folder)

loaded = ck.from_pretrained(folder)
print(f"Loaded {sum(isinstance(layer, ck.nn.QuantLinear) for layer in loaded.modules())} quantized layers")
print(tokenizer.decode(loaded.generate(tokens[None, :16], max_new_tokens=16, do_sample=False)[0]))

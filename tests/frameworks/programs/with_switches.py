"""usage, on two ranks: with_switches.py FRAMEWORK CODE...

Sets a framework up with these pieces of code, and prints what reached torch in the first forward pass.
"""

import ast
import json
import os
import sys

import lightning as L
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from lightning.pytorch.strategies import DDPStrategy
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from gradclinic.graph.nodes import walk

framework, *pieces = sys.argv[1:]
sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
model = get_peft_model(LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2)), LoraConfig(r=2)).train()
rows, keywords = torch.randint(16, (8, 4)), {}
for piece in pieces:
    call = ast.parse(piece).body[0].value
    if isinstance(call.func, ast.Attribute):
        exec(piece)
    else:
        holder = {
            each.__name__: each for each in (TrainingArguments, DistributedDataParallelKwargs, DDPStrategy)
        }[call.func.id]
        keywords |= {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
seen = {}


def look(module, inputs, output):
    if isinstance(module, torch.nn.Embedding):
        seen["embedding"] = output
    elif module is model.get_base_model().lm_head:
        seen["use_reentrant"] = any("CheckpointFunction" in node.name() for node in walk([output.grad_fn]))
    elif isinstance(module, DistributedDataParallel):
        seen["requires_grad"] = seen.pop("embedding").requires_grad
        seen.update(find_unused_parameters=module.find_unused_parameters, static_graph=module.static_graph)
        torch.distributed.barrier()
        os.write(1, f"\nseen: {json.dumps(seen)}\n".encode())
        os._exit(0)


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model

    def training_step(self, batch, index):
        return self.model(input_ids=batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


torch.nn.modules.module.register_module_forward_hook(look)
if framework == "Trainer":
    arguments = holder("out", use_cpu=True, report_to="none", **keywords)
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()
elif framework == "accelerate":
    Accelerator(cpu=True, kwargs_handlers=[holder(**keywords)]).prepare(model)(input_ids=rows)
else:
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=holder(**keywords), logger=False)
    trainer.fit(Task(), torch.utils.data.DataLoader(rows, batch_size=2))

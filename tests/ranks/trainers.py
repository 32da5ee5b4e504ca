"""Trains a tiny model with Transformers' Trainer or TRL's SFTTrainer. As a script, it does so on each rank."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

import megatron_mmdata as mm

SIZES = {"vocab_size": 99, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16, "initializer_range": 0.3}
STEPS, RATE = 4, 0.5


def tiny(kind="llama", auto=transformers.AutoModelForCausalLM, **keys):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(kind, num_attention_heads=2, **SIZES | keys))


def trainer_for(kind, recipe, folder, model=None, *, options=None, **arguments):
    """Returns a trainer that takes plain steps of SGD, and lists the tokens that it is given in `seen`."""
    base, config, options = transformers.Trainer, transformers.TrainingArguments, dict(options or {})
    if kind == "sft":
        import tokenizers
        import trl

        base, config = trl.SFTTrainer, trl.SFTConfig
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "bos": 1, "eos": 2}, "pad"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="eos")
        options.setdefault("processing_class", tokenizer)

    class Trainer(mm.TrainerMixin, base):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.seen.append(inputs["input_ids"].flatten().tolist())
            return super().training_step(model, inputs, num_items_in_batch)

    usual = {"max_steps": STEPS, "logging_steps": 1, "save_steps": 2, "per_device_eval_batch_size": 2}
    usual |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    usual |= {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
    trainer = Trainer(model or tiny(), config(str(folder), **usual | arguments), recipe=recipe, **options)
    trainer.seen = []
    return trainer


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for kind in sys.argv[2:]:
        arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
        trainer = trainer_for(
            kind, folder / "recipe.json", folder / kind, eval_strategy="steps", eval_steps=2, **arguments
        )
        trainer.train()
        found = {"seen": trainer.seen, "log": trainer.state.log_history}
        (folder / f"{kind}{os.environ['RANK']}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()

"""Runs Bridge's own `pretrain` on a CPU, once for each run in a JSON file. A run gives settings by dotted names."""

import functools
import gc
import importlib.abc
import importlib.machinery
import importlib.util
import json
import logging
import pkgutil
import runpy
import sys
import types
from pathlib import Path
from unittest import mock

import torch

import megatron_mmdata as mm
from megatron_mmdata.plugin.stand_ins import cuda
from megatron_mmdata.plugin.stand_ins.trainer import stand_in_for_trainer

stand_in_for_trainer("h100")
from megatron.core import parallel_state  # noqa: E402
from megatron.core.extensions import transformer_engine as extensions  # noqa: E402
from megatron.core.msc_utils import MultiStorageClientFeature  # noqa: E402
from megatron.core.utils import unwrap_model  # noqa: E402

from megatron_mmdata.plugin.stand_ins.engine import stand_in_for_transformer_engine  # noqa: E402

stand_in_for_transformer_engine()


class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return Anything(name, (), {"__init__": cuda.returns(None), "__bool__": cuda.returns(False)})


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """What Bridge imports for GPUs and for other models. To Megatron-Core and Transformers it stays missing."""

    NAMES = "transformer_engine transformer_engine_torch modelopt nvidia_resiliency_ext diffusers fla datasets peft"

    def find_spec(self, name, *_):
        if name.partition(".")[0] in self.NAMES.split() or name.startswith("megatron.energon"):
            frame = sys._getframe(1)
            while frame.f_code.co_filename.startswith("<frozen"):
                frame = frame.f_back
            if frame.f_globals["__name__"].startswith("megatron.bridge"):
                return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = functools.partial(Anything.__getattr__, Anything)


RUNS = json.loads(Path(sys.argv[1]).read_text())
for name in ("utils.import_utils", "training.pretrain"):  # their expected tracebacks would hide an unexpected one
    logging.getLogger(f"megatron.bridge.{name}").disabled = True

# Bridge subclasses layers that Megatron-Core leaves undefined without Transformer Engine.
undefined = [name for name, value in vars(extensions).items() if name[:2] == "TE" and not isinstance(value, type)]
with mock.patch.multiple(extensions, **{name: Anything(name, (), {}) for name in undefined}):
    sys.meta_path.append(Absent())
    from megatron.bridge.models.ernie import ernie55_step
    from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
    from megatron.bridge.training import config as c
    from megatron.bridge.training import eval as evaluation
    from megatron.bridge.training import gpt_step, initialize, setup, vlm_step
    from megatron.bridge.training import train as training
    from megatron.bridge.training.callbacks import Callback
    from megatron.bridge.training.pretrain import pretrain
    from megatron.bridge.training.utils.checkpoint_utils import read_train_state
    from megatron.bridge.utils.instantiate_utils import instantiate

    names = {run["step"] for run in RUNS.values() if "." in run.get("step", "")}
    STEPS = {name: pkgutil.resolve_name(f"megatron.bridge.{':'.join(name.rsplit('.', 1))}") for name in names}

for name in [name for name in sys.modules if isinstance(getattr(sys.modules[name], "__loader__", None), Absent)]:
    del sys.modules[name]
visible = types.SimpleNamespace(**vars(torch.cuda) | {"is_available": lambda: True, "device_count": lambda: 1})
initialize.torch = cuda.Overlay(torch, cuda=visible)
initialize._warmup_jit_function = initialize._bind_cuda_context_on_autograd_worker = mock.Mock()
setup.setup_logging = cuda.returns(None)  # it takes longer than a tiny run trains
for module in (training, evaluation):
    module.get_tensor_shapes_adjust_fn_for_distillation = cuda.returns(None)


@functools.cache
def group_of(ranks, new_group=torch.distributed.new_group):
    return new_group(ranks)


# Each run asks for dozens of groups, and gloo's threads spin for as long as a group lives. So the runs share theirs.
torch.distributed.new_group = lambda ranks=None, *_, **__: group_of(ranks and tuple(sorted(ranks)))
torch.distributed.destroy_process_group = cuda.returns(None)

TINY = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "seq_length": 64, "vocab_size": 512}
TINY |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.2}
TINY |= {"transformer_layer_spec": local_layer_spec, "transformer_impl": "local", "use_cpu_initialization": True}
TINY |= dict.fromkeys(("gradient_accumulation_fusion", "masked_softmax_fusion", "persist_layer_norm"), False)
TINY |= {"apply_rope_fusion": False, "cross_entropy_loss_fusion": False, "pipeline_dtype": torch.float32}


PROVIDERS = runpy.run_path(str(Path(__file__).with_name("bridge_models.py")))["PROVIDERS"]


def model_of(family, folder):
    return PROVIDERS[family](folder, TINY) if family else GPTModelProvider(**TINY, position_embedding_type="rope")


def calls_gpt_step(state, data_iterator, model):
    return gpt_step.forward_step(state, data_iterator, model)


def ignores_boundaries(data_iterator, model):
    rows = next(data_iterator)
    losses = model(rows["tokens"], rows["position_ids"], None, labels=rows["labels"])
    return losses, functools.partial(gpt_step.masked_next_token_loss, rows["loss_mask"])


def calls_ernie_step(state, data_iterator, model):
    """Gives the model boundaries, but those of one document for each micro-batch."""
    return ernie55_step.forward_step(state, data_iterator, model)


def reads_twice(state, data_iterator, model):
    next(data_iterator)
    return gpt_step.forward_step(state, data_iterator, model)


STEPS |= {step.__name__: step for step in (calls_gpt_step, reads_twice, ignores_boundaries, calls_ernie_step)}
STEPS |= {"gpt": gpt_step.forward_step, "vlm": vlm_step.forward_step}
STEPS |= {"partial_of_gpt_step": functools.partial(gpt_step.forward_step, return_schedule_plan=False)}


class DropInput(Callback):
    """Makes a model that ignores one of its inputs."""

    def __init__(self, name):
        self.name = name

    def on_train_start(self, context):
        def drop(_, positional, named):
            return positional, {name: value for name, value in named.items() if name != self.name}

        context.model[0].register_forward_pre_hook(drop, with_kwargs=True)


class CompareGradients(Callback):
    """Prints how far the first step's gradients are from those of the weighted mean over the documents' tokens."""

    def __init__(self, documents):
        self.documents = documents

    def on_train_start(self, context):
        model = unwrap_model(context.model[0])
        total = count = 0
        for ids, weight in self.documents:
            ids = torch.tensor([ids])
            logits = model(ids[:, :-1], torch.arange(ids.shape[1] - 1)[None], None)
            total += weight * torch.nn.functional.cross_entropy(logits[0], ids[0, 1:], reduction="sum")
            count += weight * (ids.shape[1] - 1)
        self.expected = torch.cat([each.flatten() for each in torch.autograd.grad(total / count, model.parameters())])

    def on_train_step_end(self, context):
        found = torch.cat([each.main_grad.flatten() for each in context.model[0].parameters()])
        print(f"gradient error {(found - self.expected).norm() / self.expected.norm():.8f}")


class LossOfEachAlone(Callback):
    """Prints the untrained model's mean loss on a file of samples, each of which it gets as its own `forward` wants."""

    def __init__(self, path):
        self.samples = torch.load(path)

    @torch.no_grad()
    def on_train_start(self, context):
        model = unwrap_model(context.model[0])
        losses = []
        for inputs, trained in self.samples:
            output = model(**inputs, attention_mask=None, labels=inputs["input_ids"].roll(-1, 1))
            losses.append((output[0] if isinstance(output, tuple) else output)[0, trained])
        print(f"loss of each alone {torch.cat(losses).mean():.8f}")


def train(
    recipe, family=None, folder=None, step=None, drop=None, documents=None, alone=None, saved_dataset=None, **settings
):
    is_remote = any(str(value).startswith("msc://") for value in settings.values())
    MultiStorageClientFeature.enable() if is_remote else MultiStorageClientFeature.disable()
    dataset = mm.bridge_dataset(recipe, num_workers=0, persistent_workers=False)
    config = c.ConfigContainer(
        model=model_of(family, folder),
        dataset=instantiate(saved_dataset | {"recipe": recipe}) if saved_dataset else dataset,
        train=c.TrainingConfig(train_iters=6, micro_batch_size=2, global_batch_size=8),
        validation=c.ValidationConfig(eval_iters=1, eval_interval=100),
        optimizer=c.OptimizerConfig(lr=0.01, min_lr=0.01, use_distributed_optimizer=False),
        scheduler=c.SchedulerConfig(lr_decay_style="constant", start_weight_decay=0, end_weight_decay=0),
        ddp=c.DistributedDataParallelConfig(use_distributed_optimizer=False),
        logger=c.LoggerConfig(log_interval=1),
        tokenizer=c.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=511),
        checkpoint=c.CheckpointConfig(async_save=False),
        dist=c.DistributedInitConfig(distributed_backend="gloo"),
    )
    for name, value in settings.items():
        section, key = name.split(".")
        setattr(getattr(config, section), key, value)
    callbacks = [DropInput(drop)] if drop else [CompareGradients(documents)] if documents else None
    callbacks = [LossOfEachAlone(alone)] if alone else callbacks
    forward_step = STEPS[step or ("vlm" if family else "gpt")]
    pretrain(config, object.__new__(forward_step) if isinstance(forward_step, type) else forward_step, callbacks)


for name, run in RUNS.items():
    torch.distributed.barrier()
    print(f"\n=== {name}", flush=True) if torch.distributed.get_rank() == 0 else None
    torch.distributed.barrier()
    read_train_state.cache_clear()  # the run before has counted on in what it read
    gc.freeze()  # Bridge collects garbage twice in a run, and would walk all that is imported
    try:
        train(**run)
    except mm.MMDataError as error:
        print(f"refused: {error}")
        parallel_state.destroy_model_parallel()
    sys.stdout.flush()

"""Trains one rank of the demo, through the provider and Megatron's schedule. `mmdata demo` starts it.

Megatron is imported inside the functions, after the stand-ins for a GPU have loaded it without its warnings.
"""

import argparse
import functools
import itertools
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from ..batch.batch import Batch
from ..errors import MMDataError
from ..models.get_batch import get_batch
from ..plugin.arguments import add_arguments, resolve_provider
from ..plugin.stand_ins.cuda import stand_in_for_cuda

LEARNING_RATE = 3e-3
CHECKPOINT = "model.pt"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a run reports to `mmdata demo`."""

    losses: dict[int, float]
    """The loss of each step, by its number."""
    fill: float
    wait: float
    """The share of the time that was spent waiting for data."""
    picture_losses: list[float] | None
    """A model of pictures has two: the loss with each caption's own picture, and with another."""

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Outcome":
        values = json.loads(path.read_text())
        values["losses"] = {int(step): loss for step, loss in values["losses"].items()}
        return cls(**values)


def main() -> None:
    parser = add_arguments(argparse.ArgumentParser())
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--global-batch-size", type=int, required=True)
    parser.add_argument("--micro-batch-size", type=int, required=True)
    parser.add_argument("--save", help="where a checkpoint goes, half way")
    parser.add_argument("--load", help="the checkpoint to resume from")
    parser.add_argument("--report", type=Path, required=True, help="where the Outcome goes")
    parser.add_argument("--cpu", action="store_true")
    parser.set_defaults(mmdata_style="batch", dataloader_type="external", consumed_train_samples=0)
    args = parser.parse_args()

    warnings.filterwarnings("ignore", module="megatron(?!_mmdata)|torch|.*demo")
    if args.cpu:
        stand_in_for_cuda()
    else:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if args.cpu else "nccl")
    try:
        Trainer(args).run()
    except MMDataError as error:
        sys.exit(f"mmdata: {error}")
    dist.destroy_process_group()


class Trainer:
    """A Trainer holds one rank's model, optimizer and data."""

    def __init__(self, args: argparse.Namespace) -> None:
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.distributed.finalize_model_grads import finalize_model_grads

        from . import models

        parallel_state.initialize_model_parallel()
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        self.args = args
        saved = torch.load(Path(args.load, CHECKPOINT), "cpu", weights_only=True) if args.load else None
        args.consumed_train_samples = saved["consumed"] if saved else 0

        provider = resolve_provider(args)
        self.data, _, _ = provider((args.steps * args.global_batch_size, 0, 0), args=args)
        stream = self.data.loader.stream
        self.seq_length = stream.recipe.seq_length
        self.has_pictures = bool(stream.modalities)

        config = models.tiny_config(finalize_model_grads_func=finalize_model_grads)
        vocab_size = stream.tokenizer.vocabulary.size
        if self.has_pictures:
            from .vlm import vision_language_model

            self.module = vision_language_model(config, vocab_size, self.seq_length, stream.modalities[0])
        else:
            causal = stream.recipe.objective == "causal"
            self.module = models.language_model(config, vocab_size, self.seq_length, causal)
        self.module.cuda()
        self.optimizer = torch.optim.AdamW(self.module.parameters(), LEARNING_RATE)
        if saved:
            self.module.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
        self.model = DistributedDataParallel(config, DistributedDataParallelConfig(), self.module)
        self.real_tokens = 0
        self.slots = 0

    def run(self) -> None:
        """Trains to the last step. The first rank reports, and saves a checkpoint half way if it is asked to."""
        args = self.args
        is_first_rank = dist.get_rank() == 0
        first_step = args.consumed_train_samples // args.global_batch_size + 1
        losses = {}
        began = time.perf_counter()
        for step in range(first_step, args.steps + 1):
            losses[step] = self.step()
            if is_first_rank and args.save:
                if step == 1 or step % max(1, args.steps // 8) == 0:
                    print(f"  step {step:3}  loss {losses[step]:.4f}", flush=True)
                if step == args.steps // 2:
                    self.save(step)

        counts = torch.tensor([self.real_tokens, self.slots], device="cuda")
        dist.all_reduce(counts)
        real_tokens, slots = counts.tolist()
        picture_losses = self.compare_pictures() if self.has_pictures and args.save else None
        if is_first_rank:
            wait = self.data.loader.waited / (time.perf_counter() - began)
            outcome = Outcome(losses=losses, fill=real_tokens / slots, wait=wait, picture_losses=picture_losses)
            outcome.write(args.report)

    def save(self, step: int) -> None:
        state = {
            "model": self.module.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "consumed": step * self.args.global_batch_size,
        }
        torch.save(state, Path(self.args.save, CHECKPOINT))

    def step(self) -> float:
        """Takes one step, and returns its mean loss over the labels of all ranks."""
        from megatron.core.pipeline_parallel import get_forward_backward_func

        args = self.args
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=self.forward_step,
            data_iterator=self.data,
            model=[self.model],
            num_microbatches=args.global_batch_size // (args.micro_batch_size * dist.get_world_size()),
            seq_length=self.seq_length,
            micro_batch_size=args.micro_batch_size,
            forward_only=False,
        )
        for parameter in self.module.parameters():
            parameter.grad = parameter.main_grad
        self.optimizer.step()
        totals = torch.stack([report["lm loss"] for report in reports]).sum(0)
        dist.all_reduce(totals)
        loss, labels = totals
        return float(loss / labels.clamp(min=1))

    def forward_step(self, data: Iterator[Batch], model: torch.nn.Module) -> tuple[torch.Tensor, Callable[..., object]]:
        from .models import token_loss

        batch = next(data)
        self.real_tokens += batch.tokens
        self.slots += batch.input_ids.numel()
        return self.token_losses(model, batch), functools.partial(token_loss, batch.loss_mask)

    def token_losses(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        inputs, _ = get_batch(None, "mimo" if self.has_pictures else "megatron", batch)
        output = model(**inputs)
        return output[0] if self.has_pictures else output  # a MimoModel returns the loss mask too

    @torch.no_grad()
    def compare_pictures(self) -> list[float]:
        """Returns the loss on the next batches with their own pictures, and with those of the batch before."""
        totals = torch.zeros(3, device="cuda")
        previous = None
        for batch in itertools.islice(self.data, 5):
            own = batch.media["pixel_values"]
            if previous is not None and len(previous) and previous.shape[1:] == own.shape[1:]:
                with_own = (self.token_losses(self.module, batch) * batch.loss_mask).sum()
                batch.media["pixel_values"] = previous[torch.arange(len(own)) % len(previous)]
                with_others = (self.token_losses(self.module, batch) * batch.loss_mask).sum()
                totals += torch.stack([with_own, with_others, batch.loss_mask.sum()])
            previous = own
        dist.all_reduce(totals)
        with_own, with_others, labels = totals
        return [float(with_own / labels), float(with_others / labels)]


if __name__ == "__main__":
    main()

"""One rank of the demo: trains through the provider and Megatron's schedule. `mmdata demo` starts it."""

import argparse
import functools
import itertools
import json
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..errors import MMDataError
from ..models.get_batch import get_batch
from ..plugin.arguments import add_arguments, resolve_provider
from ..plugin.stand_ins.cuda import stand_in_for_cuda

LEARNING_RATE = 3e-3


def main() -> None:
    parser = add_arguments(argparse.ArgumentParser())
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--global-batch-size", type=int, required=True)
    parser.add_argument("--micro-batch-size", type=int, required=True)
    parser.add_argument("--save", help="where a checkpoint goes, half way")
    parser.add_argument("--load")
    parser.add_argument("--report", type=Path, required=True)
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
    def __init__(self, args: argparse.Namespace) -> None:
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.distributed.finalize_model_grads import finalize_model_grads

        from . import models

        parallel_state.initialize_model_parallel()
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        self.args = args
        saved = torch.load(Path(args.load, "model.pt"), "cpu", weights_only=True) if args.load else None
        args.consumed_train_samples = saved["consumed"] if saved else 0

        self.data, _, _ = resolve_provider(args)((args.steps * args.global_batch_size, 0, 0), args=args)
        stream = self.data.loader.stream
        self.recipe = stream.recipe
        config = models.tiny_config(finalize_model_grads_func=finalize_model_grads)
        causal = self.recipe.objective == "causal"
        sizes = (stream.tokenizer.vocabulary.size, self.recipe.seq_length)
        self.style = "mimo" if stream.modalities else "megatron"
        if stream.modalities:
            from .vlm import vision_language_model

            self.module = vision_language_model(config, *sizes, stream.modalities[0])
        else:
            self.module = models.language_model(config, *sizes, causal)
        self.module.cuda()
        self.optimizer = torch.optim.AdamW(self.module.parameters(), LEARNING_RATE)
        if saved:
            self.module.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
        self.model = DistributedDataParallel(config, DistributedDataParallelConfig(), self.module)
        self.token_loss = models.token_loss
        self.slots = torch.zeros(2, device="cuda")
        """Real tokens, and all slots."""

    def run(self) -> None:
        args, losses, began = self.args, {}, time.perf_counter()
        for step in range(args.consumed_train_samples // args.global_batch_size + 1, args.steps + 1):
            losses[step] = self.step()
            if dist.get_rank() == 0 and args.save:
                if step == 1 or step % max(1, args.steps // 8) == 0:
                    print(f"  step {step:3}  loss {losses[step]:.4f}", flush=True)
                if step == args.steps // 2:
                    state = {"model": self.module.state_dict(), "optimizer": self.optimizer.state_dict()}
                    torch.save(state | {"consumed": step * args.global_batch_size}, Path(args.save, "model.pt"))
        dist.all_reduce(self.slots)
        pictures = self.compare_pictures() if self.style == "mimo" and args.save else None
        if dist.get_rank() == 0:
            wait = self.data.loader.waited / (time.perf_counter() - began)
            args.report.write_text(
                json.dumps(
                    {"losses": losses, "fill": float(self.slots[0] / self.slots[1]), "wait": wait, "pictures": pictures}
                )
            )

    def step(self) -> float:
        from megatron.core.pipeline_parallel import get_forward_backward_func

        args = self.args
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=self.forward_step,
            data_iterator=self.data,
            model=[self.model],
            num_microbatches=args.global_batch_size // (args.micro_batch_size * dist.get_world_size()),
            seq_length=self.recipe.seq_length,
            micro_batch_size=args.micro_batch_size,
            forward_only=False,
        )
        for parameter in self.module.parameters():
            parameter.grad = parameter.main_grad
        self.optimizer.step()
        totals = torch.stack([report["lm loss"] for report in reports]).sum(0)
        dist.all_reduce(totals)
        return float(totals[0] / totals[1].clamp(min=1))

    def forward_step(self, data: Any, model: Any) -> tuple[torch.Tensor, Any]:
        batch = next(data)
        self.slots[0] += batch.tokens
        self.slots[1] += batch.input_ids.numel()
        return self.losses(model, batch), functools.partial(self.token_loss, batch.loss_mask)

    def losses(self, model: Any, batch: Any) -> torch.Tensor:
        output = model(**get_batch(None, self.style, batch)[0])
        return output[0] if self.style == "mimo" else output

    @torch.no_grad()
    def compare_pictures(self) -> list[float]:
        """The loss on the next batches with their own pictures, and with those of the batch before."""
        totals, others = torch.zeros(3, device="cuda"), None
        for batch in itertools.islice(self.data, 5):
            own = batch.media["pixel_values"]
            if others is not None and len(others) and others.shape[1:] == own.shape[1:]:
                totals[0] += (self.losses(self.module, batch) * batch.loss_mask).sum()
                batch.media["pixel_values"] = others[torch.arange(len(own)) % len(others)]
                totals[1] += (self.losses(self.module, batch) * batch.loss_mask).sum()
                totals[2] += batch.loss_mask.sum()
            others = own
        dist.all_reduce(totals)
        return (totals[:2] / totals[2]).tolist()


if __name__ == "__main__":
    main()

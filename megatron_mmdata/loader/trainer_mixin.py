"""The TrainerMixin, with which Transformers' `Trainer` and TRL's `SFTTrainer` train on a recipe.

It gives them a Loader that Accelerate never sees, so nothing shards the rows again or skips batches at a resume.
Transformers is imported only by the class that the mixin is combined with.
"""

import json
import math
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ..batch.fields import NO_LABEL
from ..errors import RecipeError
from ..models.get_batch import LossInputs, get_batch
from ..models.hf_loss import has_weights
from ..models.inputs import Arguments
from ..recipe.recipe import Recipe
from ..recipe.sections import SPLITS
from ..recipe.topology import Topology
from ..storage.atomic import publish
from ..stream.earlier_stage import STATE_FILE
from ..stream.stream import Stream
from ..tokenize.load import BUILT_IN
from .loader import Loader, State
from .loss_meter import LossMeter
from .loss_record import LossWriter

SLOTS_AT_ONCE = 1024
"""The loss of each token is computed for so many slots at a time, so that their logits need little further memory."""

_Trainer: Any = object
"""To the type checker, this stands for the trainer that comes after the mixin."""


class _ModelInputs(Arguments):
    """_ModelInputs are the arguments of a model's `forward`, with the loss inputs of the same micro-batch."""

    loss_inputs: LossInputs


class _Batches:
    """_Batches take the place of a DataLoader. Each epoch goes on where the last one ended."""

    def __init__(self, loader: Loader, length: int | None) -> None:
        self.loader = loader
        self._length = length

    def __iter__(self) -> Iterator[_ModelInputs]:
        loader = self.loader
        for batch in loader:
            arguments, loss_inputs = get_batch(None, "hf", batch, topology=loader.topology, device=loader.device)
            inputs = _ModelInputs(arguments)
            inputs.loss_inputs = loss_inputs
            yield inputs

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("a run of `max_steps` has no epochs")
        return self._length


class TrainerMixin(_Trainer):
    """A TrainerMixin makes a trainer read a recipe: `class T(mm.TrainerMixin, transformers.Trainer)`.

    A batch size counts rows. The loss of a step is the mean over all its tokens, each with its `loss_weight`.

    Args:
        model: The trainer's model.
        args: The trainer's arguments. Any other of its parameters must be given by name.
        recipe: The recipe, or its file. It takes the place of `train_dataset` and, by default, of `eval_dataset`.
    """

    loss_is_scaled_for_ga = True

    def __init__(
        self, model: Any = None, args: Any = None, *, recipe: Recipe | str | os.PathLike[str], **options: Any
    ) -> None:
        if not hasattr(super(), "get_resumed_dataloader") or not hasattr(super(), "loss_is_scaled_for_ga"):
            raise RecipeError("`mm.TrainerMixin` must come before a `Trainer` of Transformers 5.27 or later. Upgrade.")
        if options.get("train_dataset") is not None:
            raise RecipeError("The trainer got both `recipe` and `train_dataset`. Remove one.")
        self.recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
        self.loader: Loader | None = None
        """The Loader of the training rows, once `train` has begun."""
        self.loss_inputs: LossInputs | None = None
        """What `get_batch` has returned beside the model's inputs that `compute_loss` is given."""
        self._checkpoint: Path | None = None
        self._saved_state: State | None = None
        self._consumed_before_step: dict[int, int] = {}
        self._meter: LossMeter | None = None
        self._is_step_measured = False
        self._eval_sums = torch.zeros(2)

        # The trainers insist on datasets, and TRL looks into them.
        self._is_sft = any(kind.__name__ == "SFTTrainer" for kind in type(self).__mro__)
        self._stand_in = object()
        if self._is_sft:
            self._stand_in = options["train_dataset"] = _prepare_sft(self.recipe, model, args, options)
        if options.get("eval_dataset") is None:
            options["eval_dataset"] = self._stand_in
        super().__init__(model, args, **options)
        self._topology = self._find_topology()

    def _prepare_dataset(self, dataset: object, *args: object, **kwargs: object) -> object:
        return dataset if dataset is self._stand_in else super()._prepare_dataset(dataset, *args, **kwargs)

    def _find_topology(self) -> Topology:
        if self.args.n_gpu > 1:
            raise RecipeError(
                f"This process sees {self.args.n_gpu} GPUs, and DataParallel cannot divide packed rows among them. "
                "Start a process for each with torchrun, or set CUDA_VISIBLE_DEVICES."
            )
        if self.get_cp_size() * self.get_sp_size() > 1:
            raise RecipeError(
                "The trainer's context and sequence parallelism are not told where documents start. Turn them off."
            )
        tp_size = self.get_tp_size()
        dp_rank, tp_rank = divmod(self.args.process_index, tp_size)
        return Topology(dp_rank=dp_rank, dp_size=self.args.world_size // tp_size, tp_rank=tp_rank, tp_size=tp_size)

    def _open(self, split: str, rows: int, **options: Any) -> Loader:
        device = self.args.device
        return Loader(self.recipe, split, micro_batch_size=rows, topology=self._topology, device=device, **options)

    # Training and resuming.

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        from transformers.trainer_utils import get_last_checkpoint

        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        self._checkpoint = Path(folder) if folder else None
        self._saved_state = _read_state(self._checkpoint, self.args.ignore_data_skip) if self._checkpoint else None
        try:
            output = super().train(resume_from_checkpoint, *args, **kwargs)
            if self._meter:
                self._meter.flush()
            return output
        finally:
            if self.loader:
                self.loader.close()

    def get_train_dataloader(self) -> _Batches:
        if self.loader:  # as when the trainer tries a smaller batch size
            self.loader.close()
        self.loader = self._open("train", self._train_batch_size, state=self._saved_state)
        earlier_run = self._checkpoint.parent if self._checkpoint else None
        writer = LossWriter(Path(self.args.output_dir), recipe=self.recipe.file, earlier=earlier_run)
        self._meter = LossMeter(self.loader, writer)
        if self.args.eval_strategy != "no" and self.eval_dataset is self._stand_in:
            self.get_eval_dataloader().loader.close()  # a recipe that holds nothing out should fail now
        if self.args.max_steps > 0:
            return _Batches(self.loader, None)

        stream = self.loader.stream
        rows = len(Stream(stream.recipe, align=stream.align, once=True))
        steps = math.ceil(rows / self.get_total_train_batch_size(self.args))
        return _Batches(self.loader, steps * self.args.gradient_accumulation_steps)

    def get_resumed_dataloader(self, dataloader: _Batches, num_batches: int) -> _Batches:
        return dataloader  # it starts at the saved state

    def get_batch_samples(
        self, epoch_iterator: Iterator[_ModelInputs], num_batches: int, device: torch.device
    ) -> tuple[list[_ModelInputs], torch.Tensor]:
        """Returns a step's micro-batches, and the total weight of their tokens as `num_items_in_batch`."""
        assert self.loader
        self._consumed_before_step = {self.state.global_step: self.loader.consumed}
        step = list(islice(epoch_iterator, num_batches))
        total = torch.stack([_weight_of(inputs.loss_inputs) for inputs in step]).sum()
        if self.args.average_tokens_across_devices:
            total = self.accelerator.reduce(total, "sum") / self._topology.tp_size
        return step, _as_divisor(total)

    def _measure(self, loss_inputs: LossInputs, loss_of_each_token: torch.Tensor) -> None:
        if self._meter:
            self._meter.add(loss_inputs, loss_of_each_token)
            self._is_step_measured = True

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """The trainer calls this after each step, and once more after each epoch."""
        if self._meter and self._is_step_measured:
            self._meter.end_step(self.state.global_step)
            self._is_step_measured = False
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        """Writes the Loader's state first, so that no complete checkpoint lacks it."""
        if self._meter:
            self._meter.flush()
        if self.args.should_save and self.loader:
            step = self.state.global_step
            # A checkpoint on a signal may be saved within a step, whose rows the weights have then not learned from.
            state = self.loader.state_at(self._consumed_before_step.get(step, self.loader.consumed))
            folder = Path(self._get_output_dir(trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            with publish(folder / STATE_FILE) as file:
                file.write(json.dumps(state).encode())
        super()._save_checkpoint(model, trial)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._meter and "loss" in logs and len(self.recipe.sources) > 1:
            logs.update({f"loss/{source}": loss for source, loss in self._meter.by_source().items()})
        super().log(logs, *args, **kwargs)

    # The loss.

    def _prepare_inputs(self, inputs: Arguments) -> Arguments:
        self.loss_inputs = getattr(inputs, "loss_inputs", None)
        prepared = super()._prepare_inputs(inputs)
        if self.loss_inputs is not None:  # the trainer has made a copy of the keys alone
            prepared.loss_inputs = self.loss_inputs
        return prepared

    @property
    def _ranks_in_total(self) -> int:
        """The number of ranks that `num_items_in_batch` covers. Their gradients are averaged, not added."""
        return self._topology.dp_size if self.args.average_tokens_across_devices else 1

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: Arguments,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> Any:
        """Returns the micro-batch's share of the step's loss.

        Some models ignore `num_items_in_batch`, and TRL takes it for a count. So they are asked for their mean.
        """
        loss_inputs = self.loss_inputs
        if loss_inputs is None or self.compute_loss_func:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if len(loss_inputs["pairs"]):
            raise RecipeError(
                "The recipe has preference pairs, and this trainer would train on the rejected answers. Write "
                "`completion: chosen`, or a `compute_loss` of your own that reads `self.loss_inputs['pairs']`."
            )
        if self.label_smoother and has_weights(loss_inputs["labels"], loss_inputs["loss_mask"]):
            raise RecipeError("`label_smoothing_factor` would ignore the recipe's `loss_weight`. Remove one.")

        if self._is_sft:
            mean, outputs = self._mean_loss_of_sft(model, inputs, loss_inputs, return_outputs)
        else:
            mean, outputs = super().compute_loss(model, inputs, True, None)
            logits = getattr(outputs, "logits", None)  # a fused loss has none
            if model.training and logits is not None:
                self._measure(loss_inputs, _loss_of_each_token(logits, loss_inputs["labels"]))

        weight = _weight_of(loss_inputs)
        share = 1.0 if num_items_in_batch is None else weight * self._ranks_in_total / num_items_in_batch
        loss = torch.where(weight > 0, mean, 0.0) * share  # the mean of no labels is NaN
        return (loss, outputs) if return_outputs else loss

    def _mean_loss_of_sft(
        self, model: torch.nn.Module, inputs: Arguments, loss_inputs: LossInputs, return_outputs: bool
    ) -> tuple[torch.Tensor, object]:
        """Returns TRL's loss with the recipe's weights, which its fused head does not take from the labels."""
        plain_labels = {name: inputs[name].as_subclass(torch.Tensor) for name in ("labels", "shift_labels")}
        all_outputs: list[Any] = []
        with model.register_forward_hook(lambda _model, _args, outputs: all_outputs.append(outputs)):
            result = super().compute_loss(model, inputs | plain_labels, return_outputs, None)
        mean, outputs = result if return_outputs else (result, None)
        losses = -next(each.log_probs for each in all_outputs if hasattr(each, "log_probs"))
        if model.training:
            self._measure(loss_inputs, losses.detach())

        if self.args.loss_type == "dft":
            losses = losses * torch.exp(-losses.detach())
        plain_share = 1 / (loss_inputs["labels"] != NO_LABEL).sum().clamp(min=1)
        weighted_shares = loss_inputs["loss_mask"] / _as_divisor(_weight_of(loss_inputs))
        return mean + (losses * (weighted_shares - plain_share)).sum(), outputs

    # Evaluation.

    def get_eval_dataloader(self, eval_dataset: object = None) -> Any:
        """Returns one pass over the valid split, or over the split of this name."""
        if (self.eval_dataset if eval_dataset is None else eval_dataset) is self._stand_in:
            eval_dataset = "valid"
        if not (isinstance(eval_dataset, str) and eval_dataset in SPLITS) or isinstance(self.eval_dataset, dict):
            return super().get_eval_dataloader(eval_dataset)
        loader = self._open(eval_dataset, self.args.eval_batch_size, once=True)
        return _Batches(loader, len(loader))

    def evaluation_loop(self, dataloader: object, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Reports the mean over all tokens, where the trainer would report the mean of the micro-batches' means."""
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        self._eval_sums = torch.zeros(2, device=self.args.device)
        with dataloader.loader:
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        total, weight = self.accelerator.reduce(self._eval_sums, "sum")
        output.metrics[f"{metric_key_prefix}_loss"] = float(total / weight)
        return output

    def prediction_step(self, model: torch.nn.Module, inputs: Arguments, *args: Any, **kwargs: Any) -> Any:
        loss, *others = super().prediction_step(model, inputs, *args, **kwargs)
        if isinstance(inputs, _ModelInputs):
            weight = _weight_of(inputs.loss_inputs)
            self._eval_sums += torch.stack([torch.where(weight > 0, loss * weight, 0.0), weight])
        return loss, *others

    def _get_num_items_in_batch(self, batch_samples: list[Arguments], device: torch.device) -> object:
        """Returns, in an evaluation, the `num_items_in_batch` with which a loss is its micro-batch's mean."""
        if self.loss_inputs is None:
            return super()._get_num_items_in_batch(batch_samples, device)
        return _as_divisor(_weight_of(self.loss_inputs)) * self._ranks_in_total


def _prepare_sft(recipe: Recipe, model: Any, args: Any, options: Arguments) -> object:
    """Completes the `options` of an SFTTrainer, and returns a dataset that it accepts and never trains on."""
    import datasets  # type: ignore[import-untyped]
    from transformers import AutoTokenizer

    if getattr(args, "assistant_only_loss", False):
        raise RecipeError("The recipe says what is trained on, with `train_on`. Remove `assistant_only_loss`.")
    if recipe.objective != "causal":
        raise RecipeError("An SFTTrainer needs `objective: causal`. Use Transformers' Trainer.")
    # TRL would look for a tokenizer where the model was loaded from.
    if options.get("processing_class") is None and not isinstance(model, str) and not model.config.name_or_path:
        if not isinstance(recipe.tokenizer, str) or recipe.tokenizer.lower() in BUILT_IN:
            raise RecipeError("An SFTTrainer needs a tokenizer of Transformers. Pass one as `processing_class`.")
        path = recipe.index_spec().locate(recipe.tokenizer)
        folder = os.path.dirname(path) if os.path.isfile(path) else path
        options["processing_class"] = AutoTokenizer.from_pretrained(
            folder if os.path.isdir(folder) else recipe.tokenizer
        )
    return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})


def _read_state(folder: Path, may_lack_it: bool) -> State | None:
    """Returns the Loader's state that a checkpoint has."""
    path = folder / STATE_FILE
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        if may_lack_it or not folder.is_dir():  # the trainer reports a missing checkpoint
            return None
        raise RecipeError(
            f"{folder} has no {STATE_FILE}, so it is unknown which rows it has trained on. Restore that file, or set "
            "`ignore_data_skip=True` to start the recipe at its first row."
        ) from None
    except ValueError:
        raise RecipeError(f"{path} is damaged. Restore it, or resume from an earlier checkpoint.") from None


def _weight_of(loss_inputs: LossInputs) -> torch.Tensor:
    return loss_inputs["loss_mask"].sum()


def _as_divisor(weight: torch.Tensor) -> torch.Tensor:
    return torch.where(weight > 0, weight, 1.0)


@torch.no_grad()
def _loss_of_each_token(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    all_logits, all_labels = logits.flatten(0, 1), labels.flatten().to(logits.device)
    parts = zip(all_logits.split(SLOTS_AT_ONCE), all_labels.split(SLOTS_AT_ONCE), strict=True)
    return torch.cat([torch.nn.functional.cross_entropy(own.float(), ids, reduction="none") for own, ids in parts])

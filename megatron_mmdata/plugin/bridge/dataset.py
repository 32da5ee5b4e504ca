"""Makes a recipe the `dataset` of a Bridge configuration.

Saved configurations name `RecipeDataset` by this module, so the class must stay here.
"""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from megatron.bridge.data.base import DatasetBuildContext, DatasetProvider
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix

from ...compat import Patch, wrap
from ...errors import RecipeError
from ...recipe.recipe import Recipe
from ...runtime import process
from ...stream.splits import sources_in
from ..job import Job
from ..loss import loss_flags
from ..trainer import let_the_wheel_start
from .flags import Config, flags_of, has_scheduler, transformer_of
from .records import had_per_token_loss
from .run import current_run, pretrain_with_our_data

log = logging.getLogger("megatron_mmdata")


@dataclass(kw_only=True)
class RecipeDataset(DatasetProvider):
    """Holds the options of `bridge_dataset`. Bridge saves its fields with every checkpoint."""

    recipe: str
    align: int | None = None
    balance: bool = True
    media_cost: float | None = None
    allow_changed_stream: bool = False
    mean_loss: bool = False
    trust_step: bool = False
    dataloader_type: str = "single"
    num_workers: int = field(default_factory=process.default_workers)

    # Bridge reads these.
    skip_getting_attention_mask_from_dataset = False  # or a middle pipeline stage would get no `cu_seqlens`
    enable_in_batch_packing = enable_global_batch_packing = yields_unpacked_samples = False

    def build_datasets(self, context: DatasetBuildContext) -> tuple[object, ...]:
        run = current_run()
        if not run or run.config.dataset is not self:
            raise RecipeError("This dataset needs the progress of a run. Give it to Bridge's `pretrain` or `finetune`.")
        return run.build_datasets(context)

    def prepare(self, config: Config) -> None:
        """Sets what the rows need in the configuration, before Bridge checks it and derives other settings."""
        recipe = Recipe.load(self.recipe)
        if self.dataloader_type != "single":
            raise RecipeError(
                f"`dataset.dataloader_type` is {self.dataloader_type!r}. Use 'single', the only one that keeps the "
                "stream's order and resumes on any number of ranks."
            )
        if getattr(getattr(config.model, "dist_train", None), "use_dist_train", False):
            raise RecipeError("Under `use_dist_train`, the encoder's ranks would be dealt other rows. Turn it off.")
        if config.validation.eval_iters and not sources_in(recipe, "valid"):
            config.validation.eval_iters = 0
            if process.rank() == 0:
                log.warning("megatron-mmdata: %s has no valid split, so nothing is evaluated.", self.recipe)
        _choose_loss(config)
        if has_scheduler(config):
            self.enable_global_batch_packing = self.yields_unpacked_samples = True
            return
        rows = max(config.train.micro_batch_size, config.validation.eval_micro_batch_size or 0)
        self.enable_in_batch_packing = recipe.layout == "thd" and config.train.micro_batch_size > 1
        if recipe.pad == "tight" or (recipe.layout == "thd" and rows > 1):
            transformer_of(config)._enable_in_batch_packing = True  # pipeline stages then tell each other their shapes


def _choose_loss(config: Config) -> None:
    """Turns the per-token loss on, unless the user or the resumed run has Megatron's mean."""
    model = transformer_of(config)
    job = replace(Job.from_args(flags_of(config)), use_torch_fsdp2=config.dist.use_torch_fsdp2)
    if loss_flags(job, had_per_token_loss(config)).get("calculate_per_token_loss"):
        model.calculate_per_token_loss = True
    if model.calculate_per_token_loss:
        config.ddp.average_in_collective = False  # the gradients are summed, and then divided by the tokens


def _prepare_config(update: Callable[..., object], call: inspect.BoundArguments) -> object:
    config = call.args[0]
    if isinstance(config.dataset, RecipeDataset):
        config.dataset.prepare(config)
    return update(*call.args, **call.kwargs)


def _join_the_run(pretrain: Callable[..., object], call: inspect.BoundArguments) -> object:
    if isinstance(call.arguments["state"].cfg.dataset, RecipeDataset):
        return pretrain_with_our_data(pretrain, call)
    return pretrain(*call.args, **call.kwargs)


let_the_wheel_start()
wrap(Patch.BRIDGE_SETTINGS, _prepare_config)
wrap(Patch.BRIDGE_RUN, _join_the_run)
register_allowed_target_prefix(f"{__name__}.")  # so that a saved configuration can be read again

"""The table of everything that this package changes in other people's code, and the functions that apply it.

No other module assigns to Megatron, Megatron-Bridge or Transformers. A patch is applied only when a run needs it, by
the module whose job it serves: search for its name to find the code. In a dry run, plugin/stand_ins/ also sends
torch's own calls for CUDA to the CPU.
"""

import contextlib
import enum
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

TESTED_MEGATRON = ("0.16.1", "0.19.0", "0.20.1", "0.21.0")
"""The versions of megatron-core on which CI runs."""


class Row(NamedTuple):
    """A Row describes one patch: what it changes, in which versions, and why."""

    targets: str
    """What is replaced, as `module:name` or `module:Class.name`. White space separates several."""
    versions: str
    """The versions that need it, among those that we test. They are megatron-core's unless a package is named."""
    reason: str


class Patch(enum.Enum):
    """Each member is a change to upstream code."""

    # The runner, which gives an unmodified script our flags and our provider.
    ADD_OUR_FLAGS = Row(
        "megatron.training.arguments:parse_args",
        "0.19 to 0.21",
        "An unmodified script's parser does not know `--mmdata-recipe`.",
    )
    SET_NEEDED_FLAGS = Row(
        "megatron.training.arguments:validate_args",
        "0.19 to 0.21",
        "The runner sets the flags that the rows need, before Megatron derives others from them.",
    )
    USE_OUR_PROVIDER = Row(
        "megatron.training.training:pretrain",
        "0.19 to 0.21",
        "A script passes its own dataset provider, and has no flag for another.",
    )
    PER_TOKEN_LOSS_IN_CONFIGS = Row(
        "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
        "0.19 to 0.21",
        "A script that writes out its model's configuration, as MIMO's does, ignores `--calculate-per-token-loss`.",
    )

    # Megatron's trainer.
    START_FROM_A_WHEEL = Row(
        "megatron.core.datasets.utils:compile_helpers",
        "0.16 to 0.21",
        "The trainer starts by running `make`, and a wheel has no Makefile.",
    )
    CHECK_EACH_STEP = Row(
        "megatron.core.num_microbatches_calculator:update_num_microbatches",
        "0.19 to 0.21",
        "The trainer passes its count of samples here before each step, wherever its version keeps that count.",
    )
    NOTE_A_SAVE = Row(
        "megatron.training.checkpointing:save_checkpoint",
        "0.19 to 0.21",
        "The trainer does not tell a dataset when it saves a checkpoint.",
    )
    RECORD_IN_CHECKPOINT = Row(
        "megatron.training.checkpointing:get_checkpoint_tracker_filename",
        "0.19 to 0.21",
        "A save calls this with its folder just before it announces the checkpoint, when our record must be there.",
    )
    COUNT_TOKENS = Row(
        "megatron.core.pipeline_parallel.schedules:forward_step_calc_loss",
        "0.19 to 0.21",
        "The scripts round the sum of the tokens' weights down, and BERT's gives the per-token loss no count at all.",
    )
    DIVIDE_BY_WEIGHTS = Row(
        "megatron.core.distributed.finalize_model_grads:finalize_model_grads",
        "0.19 to 0.21",
        "The schedules add up a step's tokens as integers.",
    )
    READ_PADDING_FIRST = Row(
        "megatron.core.pipeline_parallel.schedules:forward_step",
        "0.19 to 0.21",
        "The scripts and MimoModel pass no `padding_mask` on, so the MoE router's losses would count padding.",
    )
    LOG_STATISTICS = Row(
        "megatron.training.training:training_log",
        "0.19 to 0.21",
        "The stream's statistics go to the trainer's TensorBoard and W&B writers.",
    )
    MEASURE_LOSSES = Row(
        "megatron.core.pipeline_parallel.schedules:get_forward_backward_func",
        "0.19 to 0.21",
        "A script's loss function adds up the tokens' losses, and is not told which documents they are from.",
    )
    FOLLOW_SCHEDULER = Row(
        "megatron.core.datasets.data_schedule:reroute_samples_to_dcp_ranks",
        "0.20 to 0.21",
        "A packing scheduler does not say which documents it has put into a micro-batch.",
    )
    SKIP_ON_EVERY_RANK = Row(
        "megatron.training.training:dummy_train_step",
        "0.19 to 0.21",
        "`--iterations-to-skip` advances the iterator of tp rank 0 alone, and expects the rows of a stock script.",
    )
    VALIDATION_SETS_BY_STAGE = Row(
        "megatron.training.training:evaluate_and_print_results",
        "0.19 to 0.21",
        "Under `--full-validation` with virtual stages, the trainer takes the stages for the validation sets.",
    )
    VALIDATION_LENGTH_BY_STAGE = Row(
        "megatron.training.training:build_train_valid_test_data_iterators",
        "0.19 to 0.21",
        "Under `--full-validation`, one virtual stage leaves a list in `eval_iters`, and the next multiplies it.",
    )
    MIMO_PROCESS_GROUPS = Row(
        "megatron.core.models.mimo:MimoModel.pg_collection",
        "0.19",
        "The trainer asks every model for its process groups, and MimoModel has none.",
    )

    # Hybrid context parallelism.
    HYBRID_CP_SAMPLES = Row(
        "megatron.training.training:HybridCPDataLoaderWrapper",
        "0.19",
        "The wrapper gives documents in a form that the scripts cannot read, and that reruns cannot rewind.",
    )
    HYBRID_CP_VALIDATION = Row(
        "megatron.training.training:evaluate",
        "0.19",
        "The trainer does not put that wrapper around validation data.",
    )
    HYBRID_CP_ROTARY_GROUP = Row(
        "megatron.core.transformer.attention:Attention.forward",
        "0.19",
        "Attention rotates positions for the fixed cp group, whichever group a document has.",
    )
    HYBRID_CP_STREAM = Row(
        "megatron.core.extensions.transformer_engine:TEDotProductAttention.cp_stream",
        "0.19",
        "Attention has no CUDA stream for cp when the fixed cp size is 1.",
    )

    # Megatron's models.
    FIT_MODEL_INPUTS = Row(
        """megatron.core.models.gpt.gpt_model:GPTModel.forward
        megatron.core.models.hybrid.hybrid_model:HybridModel.forward
        megatron.core.models.mamba.mamba_model:MambaModel.forward""",
        "0.16 to 0.21",
        "The shapes of `padding_mask` and of three-axis positions depend on the model's settings and pipeline stage.",
    )
    EXPERT_BIAS_MASK = Row(
        "megatron.core.transformer.moe.router:TopKRouter._apply_expert_bias",
        "0.16 to 0.19",
        "The router lays a padding mask of [tokens] over [tokens, experts], and raises.",
    )
    MIMO_PACKING = Row(
        "megatron.core.models.mimo:MimoModel.forward",
        "0.16",
        "MimoModel takes no boundaries, so packed documents would attend to each other.",
    )

    # Megatron-Bridge.
    BRIDGE_SETTINGS = Row(
        "megatron.bridge.training.config:runtime_config_update",
        "Bridge 0.8",
        "Bridge does not show a dataset the configuration before it checks it.",
    )
    BRIDGE_RUN = Row(
        "megatron.bridge.training.pretrain:_pretrain",
        "Bridge 0.8",
        "A dataset cannot register callbacks, and is not told the forward step.",
    )
    BRIDGE_NOTE_A_SAVE = Row(
        "megatron.bridge.training.checkpointing:save_checkpoint",
        "Bridge 0.8",
        "The callback `on_checkpoint_save` comes after the checkpoint is announced, and does not name its folder.",
    )
    BRIDGE_RECORD_IN_CHECKPOINT = Row(
        "megatron.bridge.training.checkpointing:get_checkpoint_tracker_filename",
        "Bridge 0.8",
        "A save calls this with its folder before it announces the checkpoint, when our record must be there.",
    )
    BRIDGE_OMNI_SOUNDS = Row(
        "megatron.bridge.models.qwen_omni.modeling_qwen3_omni.thinker_model:Qwen3OmniThinkerModel.get_audio_features",
        "Bridge 0.8",
        "It trims the nth sound to the placeholders of the nth row, so it fails unless every row has exactly one.",
    )

    # Transformers.
    GEMMA_PACKED_PICTURES = Row(
        """transformers.models.gemma3.modeling_gemma3:create_causal_mask
        transformers.models.gemma4.modeling_gemma4:create_causal_mask
        transformers.models.gemma4_unified.modeling_gemma4_unified:create_causal_mask""",
        "Transformers 5.27",
        "In packed rows, sliding layers give each document the first one's pictures, so text sees its future.",
    )
    HF_MODEL_CALL = Row(
        "transformers.modeling_utils:PreTrainedModel.__call__",
        "Transformers 5",
        "`get_batch` is not given the model, whose layers may mix packed documents and whose loss may drop weights.",
    )

    # Dry runs, and a GPU that has no Transformer Engine.
    DRY_RUN_FLAGS = Row(
        "megatron.training.arguments:parse_args",
        "0.19 to 0.21",
        "A run with no CUDA or no Transformer Engine replaces the flags that choose a kernel or a device.",
    )
    CPU_GET_RANDOM_STATE = Row(
        "megatron.core.tensor_parallel.random:_get_cuda_rng_state",
        "0.16 to 0.21",
        "The tracker of random states reads CUDA's generators directly.",
    )
    CPU_SET_RANDOM_STATE = Row(
        "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
        "0.16 to 0.21",
        "The tracker of random states writes CUDA's generators directly.",
    )
    CPU_ROTARY_DEVICE = Row(
        "megatron.core.models.common.embeddings.rotary_pos_embedding:torch",
        "0.21",
        "The cache of rotary embeddings names a CUDA device.",
    )
    CPU_START = Row(
        "megatron.training.initialize:torch",
        "0.19 to 0.21",
        "The trainer refuses to start unless it sees a GPU.",
    )
    ENGINE_ATTENTION = Row(
        "megatron.core.models.backends:DotProductAttention",
        "0.16 to 0.21",
        "Megatron's own attention takes neither packed rows nor cp.",
    )
    ENGINE_CP_INDICES = Row(
        """megatron.core.utils:tex
        megatron.core.datasets.data_schedule:tex
        megatron.core.models.mimo.partition.utils:tex""",
        "0.16 to 0.21",
        "Packed rows are sliced for cp by a function of Transformer Engine.",
    )
    ENGINE_FOR_SCHEDULERS = Row(
        "megatron.core.transformer.transformer_config:is_te_min_version",
        "0.20 to 0.21",
        "A packing scheduler asks for a version of Transformer Engine, though it needs only attention.",
    )
    ENGINE_FOR_MIMO = Row(
        "megatron.core.models.mimo.partition.utils:_HAVE_TEX",
        "0.19 to 0.20",
        "MimoModel slices packed rows for cp only if it has imported Transformer Engine.",
    )
    ENGINE_VERSION_FOR_MIMO = Row(
        "megatron.core.models.mimo.partition.utils:is_te_min_version",
        "0.19 to 0.20",
        "MimoModel also asks for its version.",
    )
    ENGINE_ROUTER_PRODUCT = Row(
        "megatron.core.transformer.moe.moe_utils:te_general_gemm",
        "0.16",
        "The router reads this name, which is undefined without Transformer Engine.",
    )
    ENGINE_MTP_LAYERS = Row(
        "megatron.core.transformer.multi_token_prediction:is_inference_column_parallel_linear",
        "0.20 to 0.21",
        "Each MTP layer is compared with classes that exist only beside Transformer Engine.",
    )
    ENGINE_NORM = Row(
        "megatron.core.transformer.torch_norm:WrappedTorchNorm.__new__",
        "0.16 to 0.21",
        "Megatron's own norm refuses sequence parallelism.",
    )
    ENGINE_VISION_NORM = Row(
        "megatron.core.models.vision.clip_vit_model:CLIPViTModel.__init__.__defaults__",
        "0.16 to 0.21",
        "Without Transformer Engine, the vision model falls back on a norm that it cannot build.",
    )
    ENGINE_BERT_SPEC = Row(
        "megatron.core.models.bert.bert_layer_specs:bert_layer_with_transformer_engine_spec",
        "0.19 to 0.21",
        "`pretrain_bert.py` imports this spec even when it uses the local one.",
    )

    @functools.cached_property
    def targets(self) -> list["Target"]:
        return [Target(*target.split(":")) for target in self.value.targets.split()]


class Target(NamedTuple):
    """A function, a method or a value of an upstream module."""

    module: str
    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def owner(self) -> Any:
        """Imports the module, and returns it or the class in it that holds the target."""
        owner = importlib.import_module(self.module)
        for class_name in self.path.split(".")[:-1]:
            owner = getattr(owner, class_name)
        return owner


Wrapper = Callable[[Callable[..., Any], inspect.BoundArguments], Any]
"""A wrapper gets the original function and the arguments of a call, which it may change before it passes them on."""

_wrapped: set[tuple[Patch, Target]] = set()


def wrap(patch: Patch, wrapper: Wrapper) -> None:
    """Puts `wrapper` around each of the patch's targets, unless it is there already."""
    for target in patch.targets:
        if (patch, target) not in _wrapped:
            _install(target, wrapper)
            _wrapped.add((patch, target))


def wrap_if_imported(patch: Patch, wrapper: Wrapper) -> None:
    """Wraps those targets that the program has imported. It is cheap enough to be called for every batch."""
    for target in patch.targets:
        if (patch, target) not in _wrapped and target.module in sys.modules:
            if target.name in vars(target.owner()):  # an inherited method is wrapped in the class that defines it
                _install(target, wrapper)
            _wrapped.add((patch, target))


def replace(patch: Patch, value: Any) -> None:
    """Puts `value` in the place of each of the patch's targets."""
    for target in patch.targets:
        setattr(target.owner(), target.name, value)


def replace_where_present(patch: Patch, value: Any) -> None:
    """Does what `replace` does, but passes over the modules that this version of Megatron lacks."""
    for target in patch.targets:
        with contextlib.suppress(ModuleNotFoundError):
            setattr(target.owner(), target.name, value)


def _install(target: Target, wrapper: Wrapper) -> None:
    owner = target.owner()
    original = getattr(owner, target.name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapped(*positional: Any, **named: Any) -> Any:
        return wrapper(original, signature.bind(*positional, **named))

    setattr(owner, target.name, wrapped)
    if inspect.ismodule(owner) and target.module.startswith("megatron."):
        # Megatron's modules import each other's functions by name, so each holds a reference of its own.
        for name, module in list(sys.modules.items()):
            if name.startswith("megatron.") and vars(module).get(target.name) is original:
                setattr(module, target.name, wrapped)


def trainer_args() -> Any:
    """Returns the flags of Megatron's trainer, or None if this process has not started one."""
    return _trainer_global("get_args")


def trainer_config() -> Any:
    """Returns the trainer's run configuration, or None. From 0.20 on it reads many settings from this copy."""
    return _trainer_global("get_run_config")


def trainer_state() -> Any:
    """Returns the trainer's TrainState, which exists from 0.20 on, or None."""
    return _trainer_global("get_train_state")


def trainer_tokenizer() -> Any:
    """Returns the tokenizer that Megatron's trainer has built, or None."""
    return _trainer_global("get_tokenizer")


def _trainer_global(getter: str) -> Any:
    get = getattr(sys.modules.get("megatron.training.global_vars"), getter, None)
    try:
        return get() if get else None
    except AssertionError:  # which is how Megatron says that it is not set yet
        return None

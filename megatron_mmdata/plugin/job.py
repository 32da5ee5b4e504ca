"""What the plugin needs to know of a training job: Megatron's flags and ours, under Megatron's names."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import torch

from ..recipe.recipe import Recipe


class Wording:
    """A Wording lets a message name a setting as the job's user writes it. This one has Megatron's flags."""

    noun = "flags"
    verb = "Pass"
    own_script = "If your script calls megatron_mmdata.get_batch, pass `--mmdata-style batch`."

    def setting(self, name: str, value: object = None) -> str:
        flag = "--" + name.replace("_", "-")
        return f"`{flag}`" if value is None else f"`{flag} {value}`"

    def vocabulary(self, size: int) -> str:
        """Returns the settings that give the model a vocabulary of this size."""
        return f"`--tokenizer-type NullTokenizer --vocab-size {size}`"


@dataclass(frozen=True, kw_only=True)
class Job:
    """A Job holds the flags that the plugin reads.

    A flag that this Megatron lacks, or that a training loop of the user's own leaves out, has the default below. Where
    a switch has the default None, None means that the job has no such flag, so that no message can ask for it.
    """

    wording: Wording = field(default_factory=Wording)
    script: str = field(default_factory=lambda: os.path.basename(sys.argv[0]))

    mmdata_recipe: str | None = None
    mmdata_style: str = "auto"
    mmdata_image_input: str | None = None
    mmdata_align: int | None = None
    mmdata_workers: int | None = None
    mmdata_broadcast: str | None = None
    mmdata_allow_changed_stream: bool = False
    mmdata_mean_loss: bool = False
    mmdata_no_balance: bool = False
    mmdata_media_cost: float | None = None

    # The data, where there is no recipe
    data_path: Sequence[str] | None = None
    data_args_path: str | None = None
    train_data_path: Sequence[str] | None = None
    valid_data_path: Sequence[str] | None = None
    test_data_path: Sequence[str] | None = None
    per_split_data_args_path: str | None = None
    data_cache_path: str | None = None
    mock_data: bool = False
    split: str | None = None
    seed: int | None = None
    mask_prob: float | None = None
    chat_template: str | None = None
    null_tokenizer_pad_id: int = -1
    tokenizer_hf_no_include_special_tokens: bool = False
    tokenizer_type: str | None = None
    tokenizer_model: str | None = None
    vocab_file: str | None = None
    merge_file: str | None = None
    vocab_size: int | None = None
    padded_vocab_size: int | None = None
    image_size: int | None = None
    image_seq_length: int | None = None
    total_seq_length: int | None = None
    image_token_id: int | None = None
    pad_token_id: int | None = None
    fim_data: bool = False
    fim_rate: float | None = None
    fim_spm_rate: float | None = None
    fim_prefix_token: str | None = None
    fim_middle_token: str | None = None
    fim_suffix_token: str | None = None
    fim_eod_token: str = "<|endoftext|>"

    # What the script reads
    seq_length: int | None = None
    encoder_seq_length: int | None = None
    max_position_embeddings: int | None = None
    micro_batch_size: int = 1
    eval_micro_batch_size: int | None = None
    dataloader_type: str = "single"
    sft: bool = False
    dataloader_inter_document_masking: bool | None = None
    create_attention_mask_in_dataloader: bool = False
    reset_attention_mask: bool = False
    reset_position_ids: bool = False
    eod_mask_loss: bool = False
    bert_binary_head: bool = False
    model_provider: str | None = None
    """Only examples/mimo/train.py has this flag."""
    language_model_type: str | None = None
    """Only examples/multimodal/train.py has this flag."""
    use_packed_sequence: bool | None = None
    disable_vision_class_token: bool = False
    """Only pretrain_vlm.py has these two flags."""
    img_h: int = 224
    img_w: int = 224
    patch_dim: int = 16

    # The run
    save: str | None = None
    load: str | None = None
    finetune: bool = False
    ckpt_step: int | None = None
    override_ckpt_iteration: int | None = None
    non_persistent_ckpt_type: str | None = None
    non_persistent_global_ckpt_dir: str | None = None
    skip_train: bool = False
    train_iters: int | None = None
    train_samples: int | None = None
    global_batch_size: int | None = None
    rampup_batch_size: Sequence[int] | None = None
    step_batch_size_schedule: str | None = None
    exit_interval: int | None = None
    eval_iters: int = 0
    eval_interval: int | None = None
    full_validation: bool = False
    multiple_validation_sets: bool = False
    mmdata_one_validation_set: bool = False
    """Whether the plugin has set the flag above, for a job that has one set."""
    validation_set_names: Sequence[str] | None = None
    iterations_to_skip: Sequence[int] = ()
    phase_transition_iterations: Sequence[int] | str | None = None
    train_full_dataset: bool = False
    log_interval: int = 1
    tensorboard_dir: str | None = None
    wandb_project: str | None = None

    # Parallelism
    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    context_parallel_size: int = 1
    sequence_parallel: bool = False
    microbatch_group_size_per_vp_stage: int = 0
    variable_seq_lengths: bool | None = None
    tp_comm_overlap: bool = False
    hybrid_context_parallel: bool = False
    dynamic_context_parallel: bool = False
    sequence_packing_scheduler: str | None = None
    pad_packed_seq_alignment: int | str | None = None
    attention_cp_layout: str = "zigzag"
    linear_cp_layout: str = "zigzag"
    overlap_grad_reduce: bool = False
    use_megatron_fsdp: bool = False
    use_torch_fsdp2: bool = False

    # The model
    params_dtype: torch.dtype = torch.float32
    calculate_per_token_loss: bool | None = None
    transformer_impl: str | None = None
    attention_backend: object = None
    position_embedding_type: str | None = None
    hybrid_layer_pattern: str | None = None
    mtp_num_layers: int = 0
    num_experts: int = 0
    moe_router_load_balancing_type: str | Sequence[str] = ()
    moe_token_dispatcher_type: str | None = None
    overlap_moe_expert_parallel_comm: bool = False
    fp8: str | None = None
    fp8_recipe: str | None = None
    fp4: str | None = None
    cuda_graph_impl: str = "none"
    cuda_graph_modules: Sequence[object] = ()

    @classmethod
    def from_args(cls, args: Namespace) -> "Job":
        flags = dict(vars(args))
        flags.update(getattr(args, "mmdata_real_flags", {}))  # a dry run is checked as the real one would be
        if flags.get("dataloader_seq_length"):  # pretrain_vlm.py gives `seq_length` to its vision model
            flags.update(seq_length=flags["dataloader_seq_length"], encoder_seq_length=None)
        flags.update(wording=flags.get("mmdata_wording"), script=None)
        return cls(**{each.name: flags[each.name] for each in fields(cls) if flags.get(each.name) is not None})

    def flag(self, name: str, value: object = None) -> str:
        """Returns a setting as a message should name it."""
        return self.wording.setting(name, value)

    def first_given(self, *names: str) -> str | None:
        """Returns the name of the first of these flags that is set."""
        for name in names:
            if getattr(self, name):
                return name
        return None

    def style(self, recipe: Recipe) -> str:
        """Returns what the script reads: the name of a style, `batch` for a Batch, or `bridge`."""
        if self.mmdata_style != "auto":
            return self.mmdata_style
        if recipe.has_media:
            return "mimo" if self.use_packed_sequence is None else "llava"
        if recipe.objective == "mlm" and not (recipe.layout == "thd" and self.takes_packed_rows):
            return "bert"
        return "gpt"

    @property
    def has_writers(self) -> bool:
        """Whether the job logs to TensorBoard or W&B."""
        return bool(self.tensorboard_dir or self.wandb_project)

    @property
    def has_validation_sets(self) -> bool:
        return self.multiple_validation_sets and not self.mmdata_one_validation_set

    @property
    def scheduler(self) -> str | None:
        """The name of the flag under which Megatron takes each step's documents and deals them out itself."""
        return self.first_given("hybrid_context_parallel", "dynamic_context_parallel", "sequence_packing_scheduler")

    @property
    def has_dynamic_cp(self) -> bool:
        is_named = self.sequence_packing_scheduler == "default_dynamic_cp"
        return self.hybrid_context_parallel or self.dynamic_context_parallel or is_named

    @property
    def takes_packed_rows(self) -> bool:
        """Whether Megatron's own GPT script looks for `cu_seqlens`."""
        return bool(self.sft or self.dataloader_inter_document_masking)

    @property
    def packing_flag(self) -> str:
        """The flag that makes that script read packed rows rightly."""
        # The other slices by rows under cp, while THD attention and RoPE assume slices by documents.
        if self.context_parallel_size == 1 and self.dataloader_inter_document_masking is not None:
            return "dataloader_inter_document_masking"
        return "sft"

    @property
    def token_multiple(self) -> int:
        """Each rank's matrix products need a number of tokens that is a multiple of this."""
        if self.fp4 or (self.fp8 and self.fp8_recipe == "blockwise"):
            return 128
        if self.fp8:
            return 32 if self.fp8_recipe == "mxfp8" else 16
        return 1

    def rows_in_micro_batch(self, split: str) -> int:
        return self.micro_batch_size if split == "train" else self.eval_micro_batch_size or self.micro_batch_size

    @property
    def largest_micro_batch(self) -> int:
        return max(self.rows_in_micro_batch("train"), self.rows_in_micro_batch("valid"))

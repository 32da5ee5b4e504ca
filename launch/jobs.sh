# Sourced by the launchers, to turn their first argument into a command. It is the name of one of our jobs, or the path
# of any pretrain script.

# Fills the array JOB with the script and the flags of the named job, or fails if there is no such job.
# Flags that the user adds come later, and so win.
set_job() {
  local here
  here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
  case $1 in
    gpt) JOB=("$here/pretrain_gpt.py" --mmdata-recipe "$here/recipes/gpt.yaml") ;;
    codon-mlm) JOB=("$here/pretrain_mlm.py" --mmdata-recipe "$here/recipes/codon_mlm.yaml") ;;
    vlm) JOB=("$here/pretrain_vlm.py" --mmdata-recipe "$here/recipes/vlm.yaml") ;;
    dpo) JOB=("$here/train_dpo.py" --mmdata-recipe "$here/recipes/dpo.yaml" --hidden-dropout 0 --attention-dropout 0) ;;
    *) return 1 ;;
  esac
  JOB+=(
    --num-layers 12 --hidden-size 768 --num-attention-heads 12
    --position-embedding-type rope --max-position-embeddings 131072
    --micro-batch-size 1 --global-batch-size 64
    --train-iters 1000 --lr 3e-4 --lr-decay-style cosine --lr-warmup-fraction 0.01
    --log-interval 10 --eval-interval 250 --eval-iters 2 --bf16
  )
}

# Prints the Megatron-LM checkout that holds the given script, or fails if none does.
megatron_checkout_of() {
  local folder
  folder=$(realpath --no-symlinks -- "$1")
  while [[ $folder != / ]]; do
    folder=$(dirname "$folder")
    if [[ -f $folder/megatron/core/__init__.py ]]; then
      echo "$folder"
      return
    fi
  done
  return 1
}

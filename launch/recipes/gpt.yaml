# Runs as it is. Put your own files in place of the synthetic source.
seq_length: 2048
tokenizer: openai-community/gpt2
sources:
  - {path: "synthetic:text"}
  # - {path: "/data/web/*.parquet", weight: 0.7}
  # - {path: "/data/code/*.parquet", weight: 0.3, text: content}
split: {valid: 0.01}
align: 8  # so that the run can resume at cp 1, 2 or 4

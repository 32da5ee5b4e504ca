# Runs as it is. Put your own files in place of the synthetic source.
seq_length: 2048
tokenizer: codon
objective: mlm
sources:
  - {path: "synthetic:codon"}
  # - {path: "/data/cds/*.parquet", text: sequence}
split: {valid: 0.01}

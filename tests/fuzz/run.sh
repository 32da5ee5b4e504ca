#!/usr/bin/env bash
# tests/fuzz/run.sh SECONDS [tar] [image] [idx] [fasta]   Needs clang with libFuzzer. Findings go to build/fuzz.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
seconds=$1
shift
for parser in "$@"; do
  folder=$root/build/fuzz/$parser
  mkdir -p "$folder/corpus"
  clang++ -std=c++17 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
    -I"$root/csrc" "$root/tests/fuzz/parsers.cpp" -o "$folder/fuzzer"
  "${PYTHON:-python}" "$root/tests/fuzz/seeds.py" "$parser" "$folder/corpus"
  MMDATA_FUZZ=$parser "$folder/fuzzer" -max_total_time="$seconds" -timeout=10 -artifact_prefix="$folder/" "$folder/corpus"
done

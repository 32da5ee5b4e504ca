#!/usr/bin/env bash
# tests/fuzz/run.sh SECONDS [tar] [image] [idx] [fasta] [pixels]
# Needs clang with libFuzzer. Findings go to build/fuzz.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
seconds=$1
shift
library_of() {
  ldd "$("${PYTHON:-python}" -c "from PIL import $1; print($1.__file__)")" | awk -v name="$2" '$1 ~ name {print $3}'
}
for parser in "$@"; do
  folder=$root/build/fuzz/$parser
  mkdir -p "$folder/corpus"
  source=parsers.cpp
  if [ "$parser" = pixels ]; then
    source=pixels.cpp
    # The harness has no Python, so it opens the libraries that Pillow's modules link to, and not those modules.
    MMDATA_JPEG=$(library_of _imaging libjpeg)
    MMDATA_WEBP=$(library_of _webp libwebpdemux)
    export MMDATA_JPEG MMDATA_WEBP
  fi
  clang++ -std=c++17 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
    -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION -I"$root/csrc" "$root/tests/fuzz/$source" -o "$folder/fuzzer"
  "${PYTHON:-python}" "$root/tests/fuzz/seeds.py" "$parser" "$folder/corpus"
  MMDATA_FUZZ=$parser "$folder/fuzzer" -max_total_time="$seconds" -timeout=10 \
    -artifact_prefix="$folder/" "$folder/corpus"
done

#!/usr/bin/env bash
# Relaxes each memory ordering in src/sync in turn, in a copy, and checks that a loom test then fails.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
mkdir "$copy/src"
cp -r "$root/loom-tests" "$root/Cargo.lock" "$copy"
printf '[workspace]\nmembers = ["loom-tests"]\nresolver = "3"\npackage = { edition = "2024", license = "MIT" }\n' >"$copy/Cargo.toml"
cd "$copy"
export CARGO_TARGET_DIR=$root/target/weaken

cp -r "$root/src/sync" src
cargo test --quiet >/dev/null

grep -rnoE 'Ordering::(Acquire|Release|AcqRel|SeqCst)' src/sync | while IFS=: read -r file line ordering; do
  sed -i "${line}s/$ordering/Ordering::Relaxed/" "$file"
  cargo test --quiet --no-run
  if cargo test --quiet >/dev/null 2>&1; then
    echo "$file:$line: no test fails without $ordering" >&2
    exit 1
  fi
  echo "$file:$line: a test fails without $ordering"
  cp "$root/$file" "$file"
done

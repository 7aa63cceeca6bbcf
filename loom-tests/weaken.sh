#!/usr/bin/env bash
# Relaxes each memory ordering in src/sync, and removes key steps, in turn and in a copy, and checks that a loom test then fails.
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

must_fail() {
  local file=$1 edit=$2 what=$3
  sed -i "$edit" "$file"
  cargo test --quiet --no-run 2>/dev/null
  if cargo test --quiet >/dev/null 2>&1; then
    echo "$file: no test fails without $what" >&2
    exit 1
  fi
  echo "$file: a test fails without $what"
  cp "$root/$file" "$file"
}

grep -rnoE 'Ordering::(Acquire|Release|AcqRel|SeqCst)' src/sync | while IFS=: read -r file line ordering; do
  must_fail "$file" "${line}s/$ordering/Ordering::Relaxed/" "$ordering on line $line"
done
must_fail src/sync/poll_loop.rs '/raises no event/{n;s/source.poll()/false/}' "the poll after arming"
must_fail src/sync/pipeline.rs 's/state.pump(done).map(|()| true)/Ok(true)/' "posting when credit returns"
must_fail src/sync/pipeline.rs 's/drop(queue);/std::mem::forget(queue);/' "destroying the queue before its work is given out"

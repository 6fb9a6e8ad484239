#!/usr/bin/env bash
# Builds an earlier commit as target/COMMIT/debug/reach. Usage: scripts/build-commit.sh COMMIT
#
# It shares this checkout's build folder, so dependencies that have not changed are not built again.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=${1:?usage: scripts/build-commit.sh COMMIT}
folder=$PWD/target/$commit

if [ ! -d "$folder/source" ]; then
  git cat-file -e "$commit^{commit}" 2>/dev/null || {
    echo "error: this checkout lacks commit $commit: try git fetch --unshallow" >&2
    exit 1
  }
  mkdir -p "$folder/unpacking"
  git archive "$commit" | tar -x --touch -C "$folder/unpacking"
  mv "$folder/unpacking" "$folder/source"
fi

build=$(cargo metadata --format-version 1 --no-deps | sed 's/.*"build_directory":"\([^"]*\)".*/\1/')

# --examples gives dependencies the features that they have under `cargo test`. Cargo would take
# the two agent-reach packages for one, unless their settings differ.
CARGO_BUILD_BUILD_DIR=$build cargo build --locked --bins --examples \
  --manifest-path "$folder/source/Cargo.toml" --target-dir "$folder" \
  --config profile.dev.package.agent-reach.incremental=false

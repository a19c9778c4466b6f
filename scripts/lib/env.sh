# shellcheck shell=bash
# Sourced by every script: where things are, and which PostgreSQL is meant.
# What `make`, `make install` and `make run` use must also work on macOS: bash 3.2, and no GNU options.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
cd "$ROOT" || exit

# PostgreSQL refuses to run as root, so root's cache must be readable by another user.
if ((EUID == 0)); then
    CACHE=${RATE_LIMIT_CACHE:-/var/cache/rate_limit}
else
    CACHE=${RATE_LIMIT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rate_limit}
fi
export RATE_LIMIT_CACHE=$CACHE
umask 022

export PATH=$CACHE/tools/bin:$CACHE/node/bin:$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
[[ ! -d $CACHE/clang/lib ]] || export LIBCLANG_PATH=$CACHE/clang/lib CLANG_PATH=$CACHE/clang/bin/clang
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$ROOT/target}
if [[ -n ${RATE_LIMIT_DEBUG:-} ]]; then
    BUILT_CONSOLE=$CARGO_TARGET_DIR/debug/rate-limit-console
else
    BUILT_CONSOLE=$CARGO_TARGET_DIR/release/rate-limit-console
fi
export RATE_LIMIT_CONSOLE=${RATE_LIMIT_CONSOLE:-$BUILT_CONSOLE}
# Each checkout has a stage of its own, with a folder for each major version.
# RATE_LIMIT_VARIANT names a second stage within it, for another build of PostgreSQL.
RATE_LIMIT_STAGE=$CACHE/stage/$(cksum <<<"$ROOT" | cut -d' ' -f1)${RATE_LIMIT_VARIANT:+/$RATE_LIMIT_VARIANT}
export RATE_LIMIT_STAGE

die() {
    echo "error: $*" >&2
    exit 1
}

step() {
    echo "==> $*" >&2
}

source scripts/lib/postgresql.sh

# The tests of the extension alone. The others are of what is built around it.
# shellcheck disable=SC2034
EXTENSION_TESTS=(
    tests/{allocations,budgets,durability,engine,observing,overrides,replication,web}
    tests/test_{manual,object_comments,upgrades}.py
)

python_venv() {
    echo "$CACHE/venv/$(cksum <requirements.txt | cut -d' ' -f1)"
}

find_conda() {
    command -v micromamba || command -v mamba || command -v conda
}

# use_pg_config PG_CONFIG DIR: points pgrx at one pg_config, with DIR in place of the user's ~/.pgrx.
use_pg_config() {
    export PGRX_PG_CONFIG_PATH=$1 PGRX_HOME=$2
    mkdir -p "$PGRX_HOME"
    # pgrx regenerates its bindings on every build while this file is missing.
    [[ -e $PGRX_HOME/config.toml ]] || echo '[configs]' >"$PGRX_HOME/config.toml"
}

# bundle_extension DIR: puts a build in DIR, with the script that installs it.
bundle_extension() {
    local pg_config tree=$1/tree
    pg_config=$(require_pg_config)
    use_pg_config "$pg_config" "$CARGO_TARGET_DIR/pgrx-home"
    cargo pgrx package --pg-config "$pg_config" --out-dir "$tree" ${RATE_LIMIT_DEBUG:+--debug} \
        --no-default-features --features "pg$PG_MAJOR" >/dev/null
    mv "$tree$("$pg_config" --sharedir)/extension" "$1/extension"
    mv "$tree$("$pg_config" --pkglibdir)" "$1/lib"
    rm -r "$tree"
    cp packaging/install.sh "$1"
    echo "$PG_MAJOR" >"$1/PG_MAJOR"
}

build_console() {
    local profile=release
    [[ -z ${RATE_LIMIT_DEBUG:-} ]] || profile=dev
    cargo build --locked --profile "$profile" --package rate-limit-console
}

# bundle_all DIR: the extension and the console.
bundle_all() {
    bundle_extension "$1"
    build_console
    mkdir -p "$1/bin"
    cp "$BUILT_CONSOLE" "$1/bin"
}

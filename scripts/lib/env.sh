# shellcheck shell=bash
# Sourced by every script: where things are, and which PostgreSQL is meant.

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
export RATE_LIMIT_CONSOLE=${RATE_LIMIT_CONSOLE:-$CARGO_TARGET_DIR/release/rate-limit-console}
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

major_of() {
    "$1" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/'
}

if [[ -n ${PG_CONFIG:-} ]]; then
    command -v "$PG_CONFIG" >/dev/null || die "PG_CONFIG=$PG_CONFIG is not a program"
    PG_MAJOR=${PG_MAJOR:-$(major_of "$PG_CONFIG")}
fi
export OLDEST_MAJOR=15
export PG_MAJOR=${PG_MAJOR:-$OLDEST_MAJOR}

# The tests of the extension alone. The others are of what is built around it.
# shellcheck disable=SC2034
EXTENSION_TESTS=(tests/{budgets,durability,engine,observing,overrides,replication,web,test_manual.py})

# Prints the pg_config of an installation of $PG_MAJOR that has both a server and its headers.
find_pg_config() {
    local candidate
    for candidate in "${PG_CONFIG:-}" "/usr/lib/postgresql/$PG_MAJOR/bin/pg_config" \
        "$CACHE/postgresql/$PG_MAJOR/bin/pg_config" pg_config; do
        candidate=$(command -v "$candidate") || continue
        if [[ $(major_of "$candidate") == "$PG_MAJOR" && -x $("$candidate" --bindir)/initdb &&
            -f $("$candidate" --includedir-server)/postgres.h ]]; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

require_pg_config() {
    find_pg_config || die "PostgreSQL $PG_MAJOR is missing: run PG_MAJOR=$PG_MAJOR scripts/setup"
}

find_conda() {
    command -v micromamba || command -v mamba || command -v conda
}

# Points pgrx at one pg_config, leaving the user's ~/.pgrx alone.
use_pg_config() {
    export PGRX_PG_CONFIG_PATH=$1 PGRX_HOME=$CACHE/pgrx
    mkdir -p "$PGRX_HOME"
    # pgrx regenerates its bindings on every build while this file is missing.
    [[ -e $PGRX_HOME/config.toml ]] || echo '[configs]' >"$PGRX_HOME/config.toml"
}

# bundle_extension DIR: puts a release build in DIR, with the script that installs it.
bundle_extension() {
    local pg_config tree=$1/tree
    pg_config=$(require_pg_config)
    use_pg_config "$pg_config"
    cargo pgrx package --pg-config "$pg_config" --out-dir "$tree" ${RATE_LIMIT_DEBUG:+--debug} \
        --no-default-features --features "pg$PG_MAJOR" >/dev/null
    mv "$tree$("$pg_config" --sharedir)/extension" "$1/extension"
    mv "$tree$("$pg_config" --pkglibdir)" "$1/lib"
    rm -r "$tree"
    cp packaging/install.sh "$1"
    echo "$PG_MAJOR" >"$1/PG_MAJOR"
}

build_console() {
    cargo build --locked --release --package rate-limit-console
}

# bundle_all DIR: the extension and the console.
bundle_all() {
    bundle_extension "$1"
    build_console
    install -D "$CARGO_TARGET_DIR/release/rate-limit-console" "$1/bin/rate-limit-console"
}

#!/bin/sh
# Usage: [PG_CONFIG=/path/to/pg_config] [DESTDIR=/staging] ./install.sh
# Copies the files that lie beside this script into a PostgreSQL installation.
set -eu
umask 022
here=$(dirname "$0")
pg_config=${PG_CONFIG:-pg_config}

version=$("$pg_config" --version)
major=$(cat "$here/PG_MAJOR")
case $version in
    "PostgreSQL $major"[!0-9]*) ;;
    *)
        echo "error: this build is for PostgreSQL $major, but $pg_config is $version" >&2
        exit 1
        ;;
esac

# Each file is replaced by a rename, because a running server may have the old one mapped.
install_files() {
    mode=$1 target=${DESTDIR:-}$3
    for file in "$here/$2"/*; do
        [ -f "$file" ] || continue
        name=$target/$(basename "$file")
        mkdir -p "$target"
        install -m "$mode" "$file" "$name.new"
        mv -f "$name.new" "$name"
        echo "installed $name"
    done
}

install_files 755 lib "$("$pg_config" --pkglibdir)"
install_files 644 extension "$("$pg_config" --sharedir)/extension"
install_files 755 bin "$("$pg_config" --bindir)"

#!/bin/sh
# Usage: [PG_CONFIG=/path/to/pg_config] [DESTDIR=/staging] ./uninstall.sh
# Removes what install.sh of any version has copied. Run DROP EXTENSION in each database first.
set -eu
pg_config=${PG_CONFIG:-pg_config}
lib=${DESTDIR:-}$("$pg_config" --pkglibdir)
extension=${DESTDIR:-}$("$pg_config" --sharedir)/extension
bin=${DESTDIR:-}$("$pg_config" --bindir)

rm -fv "$lib/rate_limit.so" "$lib/rate_limit.dylib" "$bin/rate-limit-console" \
    "$extension/rate_limit.control" "$extension"/rate_limit--*.sql

# shellcheck shell=bash
# Sourced by env.sh: sets PG_MAJOR to the PostgreSQL that is meant, and finds its installation.

SUPPORTED_MAJORS=(15 16 17 18)

is_supported() {
    [[ " ${SUPPORTED_MAJORS[*]} " == *" $1 "* ]]
}

major_of() {
    "$1" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/'
}

has_server() {
    [[ -x $("$1" --bindir)/initdb ]]
}

has_headers() {
    [[ -f $("$1" --includedir-server)/postgres.h ]]
}

# system_bindir MAJOR: where Debian, Red Hat, Homebrew or Postgres.app has put that server, if one has.
system_bindir() {
    local bindir
    for bindir in "/usr/lib/postgresql/$1/bin" "/usr/pgsql-$1/bin" \
        {/opt/homebrew,/usr/local}/opt/"postgresql@$1/bin" \
        "/Applications/Postgres.app/Contents/Versions/$1/bin"; do
        if [[ -x $bindir/initdb ]]; then
            echo "$bindir"
            return
        fi
    done
    return 1
}

# One a line, the oldest first.
system_majors() {
    local major
    for major in "${SUPPORTED_MAJORS[@]}"; do
        if system_bindir "$major" >/dev/null; then
            echo "$major"
        fi
    done
}

apt_major() {
    local major
    major=$(apt-cache depends postgresql 2>/dev/null | sed -n 's/.*Depends: postgresql-//p') &&
        is_supported "$major" && echo "$major"
}

# The server on the PATH; else the newest of the system's, or of the cache's; else the one to install.
default_major() {
    local major
    if major=$(major_of pg_config 2>/dev/null) && is_supported "$major" && has_server pg_config; then
        echo "$major"
        return
    fi
    for major in $(system_majors | sort -r) $(cd "$CACHE/postgresql" 2>/dev/null && printf '%s\n' * | sort -r); do
        if is_supported "$major"; then
            echo "$major"
            return
        fi
    done
    apt_major || echo "${SUPPORTED_MAJORS[0]}"
}

# Whether $PG_CONFIG names the installation of $PG_MAJOR. No other may then take its place.
pg_config_is_given() {
    [[ -n ${PG_CONFIG:-} && $(major_of "$PG_CONFIG") == "$PG_MAJOR" ]]
}

# Prints the pg_config of $PG_MAJOR: the given one, or else one that has a server and its headers.
find_pg_config() {
    local candidate
    if pg_config_is_given; then
        has_headers "$PG_CONFIG" && command -v "$PG_CONFIG"
        return
    fi
    for candidate in "$(system_bindir "$PG_MAJOR")/pg_config" \
        "$CACHE/postgresql/$PG_MAJOR/bin/pg_config" pg_config; do
        candidate=$(command -v "$candidate") || continue
        if [[ $(major_of "$candidate") == "$PG_MAJOR" ]] && has_server "$candidate" &&
            has_headers "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

require_pg_config() {
    find_pg_config ||
        die "PostgreSQL $PG_MAJOR or its headers are missing: run PG_MAJOR=$PG_MAJOR scripts/setup"
}

if [[ -n ${PG_CONFIG:-} ]]; then
    command -v "$PG_CONFIG" >/dev/null || die "PG_CONFIG=$PG_CONFIG is not a program"
    PG_MAJOR=${PG_MAJOR:-$(major_of "$PG_CONFIG")}
fi
PG_MAJOR=${PG_MAJOR:-$(default_major)}
is_supported "$PG_MAJOR" ||
    die "PostgreSQL $PG_MAJOR is not supported: set PG_CONFIG or PG_MAJOR to one of ${SUPPORTED_MAJORS[*]}"

# In the tests, pg_upgrade starts from the system's oldest server, and PL/Proxy runs on it.
# If the system has none, that is the one that apt would install.
OLDEST_MAJOR=$({ system_majors | grep . || apt_major || true; echo "$PG_MAJOR"; } | sort | sed -n 1p)
export PG_MAJOR OLDEST_MAJOR

name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: PostgreSQL ${{ matrix.major }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    # Debian, because the tests drive its Chromium and the packages should run on its glibc.
    container:
      image: rust:1.95-bookworm
      # One test gives a server a small /dev/shm, in namespaces of its own.
      options: --init --shm-size 1g --privileged
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, major: 15, postgrest: v12.2.12 }
          - { runner: ubuntu-24.04, major: 16, postgrest: v14.18 }
          - { runner: ubuntu-24.04, major: 17, postgrest: v14.18 }
          - { runner: ubuntu-24.04, major: 18, postgrest: v16.2 }
          - { runner: ubuntu-24.04-arm, major: 15 }
          - { runner: ubuntu-24.04-arm, major: 18 }
    env:
      PG_MAJOR: ${{ matrix.major }}
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade tests build earlier releases from their commits.
          fetch-depth: 0
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      # The tests get nginx, Caddy and Traefik from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Add PostgreSQL's apt repository and Rust's linters
        run: |
          git config --global --add safe.directory '*'
          apt-get update
          apt-get install --yes --no-install-recommends postgresql-common
          /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y
          rustup component add clippy rustfmt
      - run: echo 0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - uses: actions/cache@v4
        with:
          path: |
            target
            /var/cache/rate_limit/tools
            /var/cache/rate_limit/releases
            /var/cache/rate_limit/postgresql
          key: pg${{ matrix.major }}-${{ runner.arch }}-${{ hashFiles('Cargo.lock') }}
      - name: Install the oldest PostgreSQL, for pg_upgrade to start from
        run: PG_MAJOR=15 scripts/setup
      - name: Install PostgREST
        if: matrix.postgrest
        env:
          VERSION: ${{ matrix.postgrest }}
        run: |
          curl --fail --silent --show-error --location --output /tmp/postgrest.tar.xz \
            "https://github.com/PostgREST/postgrest/releases/download/$VERSION/postgrest-$VERSION-linux-static-x86-64.tar.xz"
          tar --extract --file /tmp/postgrest.tar.xz --directory /usr/local/bin
          echo POSTGREST=/usr/local/bin/postgrest >>"$GITHUB_ENV"
      - run: make lint
      - run: make test
      - name: Test on a server with assertions
        if: matrix.major == 15
        run: scripts/test-assertions
      - uses: actions/upload-artifact@v4
        with:
          name: packages-pg${{ matrix.major }}-${{ runner.arch }}
          path: dist/

  # The steps of docs/install.md, and the tests that do not need Linux.
  macos:
    name: PostgreSQL ${{ matrix.major }} on macOS
    runs-on: macos-15
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # The library's name ends in .so up to 15, and in .dylib from 16.
        major: [15, 18]
    env:
      FORMULA: postgresql@${{ matrix.major }}
      RUSTUP_TOOLCHAIN: "1.95"
      LC_ALL: en_US.UTF-8
    steps:
      - uses: actions/checkout@v4
      - name: Install the tools
        run: |
          brew install "$FORMULA"
          echo "$(brew --prefix "$FORMULA")/bin" >>"$GITHUB_PATH"
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component rustfmt
      - run: scripts/setup
      - run: make
      - run: make install
      - name: Check the installed extension
        run: |
          initdb --pgdata "$RUNNER_TEMP/data" --auth trust
          pg_ctl start --pgdata "$RUNNER_TEMP/data" --log "$RUNNER_TEMP/server.log"
          make installcheck
          psql --dbname postgres --file packaging/smoke.sql
      - run: make run
      - run: scripts/test-rust

  images:
    name: Images on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
      - run: packaging/build-image 18 postgres-rate-limit
      - run: packaging/build-image --cloudnativepg 18 rate-limit-extension

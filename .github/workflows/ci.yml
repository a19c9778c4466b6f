name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: PostgreSQL ${{ matrix.major }}
    runs-on: ubuntu-24.04
    # Debian, because the tests drive its Chromium and the packages should run on its glibc.
    container:
      image: rust:1.95-bookworm
      # One test gives a server a small /dev/shm, in namespaces of its own.
      options: --init --shm-size 1g --privileged
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        major: [15, 16, 17, 18]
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
          key: pg${{ matrix.major }}-${{ hashFiles('Cargo.lock') }}
      - run: make lint
      - run: make test
      - name: Test on a server with assertions
        if: matrix.major == 15
        run: scripts/test-assertions
      - uses: actions/upload-artifact@v4
        with:
          name: packages-pg${{ matrix.major }}
          path: dist/

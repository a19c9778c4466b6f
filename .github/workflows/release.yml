# A tag such as v0.3.0 builds everything that users install, and drafts a release with it.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  clients:
    name: Clients and source
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag names this version
        run: test "$GITHUB_REF_NAME" = "v$(jq --raw-output .version META.json)"
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: scripts/package-clients
      - name: Make the archive for PGXN
        run: |
          name=rate_limit-${GITHUB_REF_NAME#v}
          git archive --prefix "$name/" --output "dist/$name.zip" HEAD
      - uses: actions/upload-artifact@v4
        with:
          name: clients
          path: dist/

  packages:
    name: Packages for PostgreSQL ${{ matrix.major }} on ${{ matrix.runner }}
    needs: clients
    runs-on: ${{ matrix.runner }}
    # Debian 12, so that the packages run on its glibc and any later one.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    strategy:
      matrix:
        major: [15, 16, 17, 18]
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    env:
      PG_MAJOR: ${{ matrix.major }}
    steps:
      - uses: actions/checkout@v4
      - name: Add PostgreSQL's apt repository and rustfmt
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends postgresql-common
          /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y
          rustup component add rustfmt
      - run: make package
      - name: Install the .deb and check it
        run: |
          apt-get install --yes ./dist/*.deb
          pg_createcluster "$PG_MAJOR" release --port 5499 --start -- --auth trust
          PGPORT=5499 PGUSER=postgres make installcheck
      - uses: actions/upload-artifact@v4
        with:
          name: packages-pg${{ matrix.major }}-${{ runner.arch }}
          path: dist/

  images:
    name: Image for PostgreSQL ${{ matrix.major }} on ${{ matrix.runner }}
    needs: packages
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        major: [15, 16, 17, 18]
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    env:
      PG_MAJOR: ${{ matrix.major }}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build, try and push
        run: |
          tag=${GITHUB_REF_NAME#v}-pg$PG_MAJOR-$(dpkg --print-architecture)
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          packaging/build-image "$PG_MAJOR" "$image:$tag"
          docker push "$image:$tag"
          if ((PG_MAJOR >= 18)); then
            packaging/build-image --cloudnativepg "$PG_MAJOR" "$image-cloudnativepg:$tag"
            docker push "$image-cloudnativepg:$tag"
          fi

  # The tags that users pull appear only once every image has passed.
  tags:
    name: Tags for both architectures
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      packages: write
    steps:
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: |
          publish() {
            local tag=$1:${GITHUB_REF_NAME#v}-pg$2
            docker buildx imagetools create --tag "$tag" --tag "$1:pg$2" "$tag-amd64" "$tag-arm64"
          }
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          for major in 15 16 17 18; do
            publish "$image" "$major"
          done
          publish "$image-cloudnativepg" 18

  release:
    needs: tags
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Draft the release, with this version's part of the changelog
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum -- * >../SHA256SUMS)
          awk -v heading="## ${GITHUB_REF_NAME#v}" '/^## / { keep = $0 == heading; next } keep' \
            CHANGELOG.md >notes.md
          gh release create "$GITHUB_REF_NAME" --draft --notes-file notes.md dist/* SHA256SUMS

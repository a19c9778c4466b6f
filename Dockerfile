# docker build --build-arg PG_MAJOR=17 --tag postgres-rate-limit:17 .
ARG PG_MAJOR=18
ARG POSTGRES_IMAGE=postgres:${PG_MAJOR}-bookworm
ARG RUST_IMAGE=rust:1.95-slim-bookworm

# Only a name: COPY --from cannot take a build argument.
FROM ${RUST_IMAGE} AS rust

# Built on the image that will run it, which also sets PG_MAJOR and has the matching apt source.
FROM ${POSTGRES_IMAGE} AS build
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo
# pgrx formats the bindings that it generates, and the Rust image has no rustfmt.
ENV RUSTFMT=true
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
WORKDIR /src
COPY Cargo.toml ./
COPY scripts/setup scripts/
COPY scripts/lib/*.sh scripts/lib/
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && scripts/setup
COPY . .
RUN DESTDIR=/out scripts/install

# With --target cloudnativepg: the extension alone, which CloudNativePG mounts into its own image.
FROM scratch AS cloudnativepg
ARG PG_MAJOR
COPY --from=build /out/usr/lib/postgresql/${PG_MAJOR}/lib/ /lib/
COPY --from=build /out/usr/share/postgresql/${PG_MAJOR}/extension/ /share/extension/
COPY LICENSE /licenses/rate_limit/

FROM ${POSTGRES_IMAGE}
COPY --from=build /out/ /

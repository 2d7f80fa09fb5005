# An image with nicless and Debian's perftest. Build it from the top of the checkout.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
COPY tools tools
COPY docs docs
RUN cargo install --locked --path crates/cli --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends perftest && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local/bin/nicless /usr/local/bin/
USER nobody

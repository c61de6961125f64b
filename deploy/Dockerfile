# From the project's root: docker build -f deploy/Dockerfile -t hopgate .
FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release && strip target/release/hopgate

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/hopgate /usr/local/bin/hopgate
USER 65532:65532
ENV HOPGATE_CONFIG=/etc/hopgate/hopgate.yaml HOPGATE_LISTEN=0.0.0.0:9670
EXPOSE 9670
ENTRYPOINT ["hopgate"]
CMD ["run", "--json"]

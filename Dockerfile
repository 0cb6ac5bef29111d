# The same image as `make image`, for whichever processor the build runs on or emulates.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN make image

FROM scratch
COPY --from=build /src/target/image/root/ /
USER 65532:65532
ENV PATH=/bin
ENTRYPOINT ["/bin/moorline"]

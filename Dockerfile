FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -ldflags='-s -w' -o /image/usr/local/bin/ ./cmd/... \
    && mkdir /empty

FROM scratch
COPY --from=build /image/ /
# The roots that the clouds' storage is checked against.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
# A new volume takes its owner from this directory.
COPY --from=build --chown=65532:65532 /empty /var/lib/muster
USER 65532:65532
ENV PATH=/usr/local/bin \
    ETCD_DATA_DIR=/var/lib/muster \
    ETCD_LISTEN_CLIENT_URLS=http://0.0.0.0:2379
VOLUME /var/lib/muster
EXPOSE 2379 2380
ENTRYPOINT ["muster"]
CMD ["serve"]

version: v2
plugins:
  - local: [go, tool, protoc-gen-go]
    out: .
    opt: module=github.com/muster/muster
  - local: [go, tool, protoc-gen-go-grpc]
    out: .
    opt: module=github.com/muster/muster
  - local: [go, tool, protoc-gen-go-vtproto]
    out: .
    opt:
      - module=github.com/muster/muster
      - features=marshal+unmarshal+size
    # Only muster's own messages lie on paths where reflection costs too much.
    types: [muster.v1, muster.log.v1, muster.peer.v1]

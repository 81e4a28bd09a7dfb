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
    # The hot messages: the log, snapshots, peer frames and the client's streams. buf adds the messages inside them.
    # Those cannot be left to reflection, which rejects a string that is not UTF-8, and a stored log may hold one.
    types:
      - muster.log.v1.Entry
      - muster.log.v1.Batch
      - muster.log.v1.Record
      - muster.peer.v1
      - muster.v1.CallBatch
      - muster.v1.ReplyBatch
      - muster.v1.WatchResponse

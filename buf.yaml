version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  # Eggroll's and etcd's wire formats fix these names.
  ignore: [proto/etcd, proto/eggroll]
  except:
    # gRPC stubs have a Go package of their own, so that fsm links no network code.
    - PACKAGE_SAME_GO_PACKAGE
    # Messages are shared between the batched stream and the unary calls.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
    # A zero value is the useful default, and is named for what it does.
    - ENUM_ZERO_VALUE_SUFFIX

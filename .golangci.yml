version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - forbidigo
    - gocritic
    - misspell
    - nolintlint
    - unconvert
  settings:
    # The directions in which packages may import one another.
    depguard:
      rules:
        state-machine-is-deterministic:
          files: ["**/fsm/**", "!$test"]
          deny:
            - { pkg: time, desc: the state machine has only the time that entries carry }
            - { pkg: os, desc: the state machine does no I/O }
            - { pkg: syscall, desc: the state machine does no I/O }
            - { pkg: net, desc: the state machine does no I/O }
            - { pkg: google.golang.org/grpc, desc: the state machine does no I/O }
            - { pkg: math/rand, desc: every member must reach the same state }
            - { pkg: crypto/rand, desc: every member must reach the same state }
        raft-stays-inside:
          files: ["!**/server/consensus/**", "!**/server/disk/**", "!**/diskfault/**"]
          deny:
            - { pkg: github.com/hashicorp/raft, desc: "server/consensus runs raft; disk and diskfault only store for it" }
        front-ends-only-translate:
          files: ["**/internal/frontend/**", "!**/internal/frontend/proxy/**", "!$test"]
          list-mode: lax
          allow: [github.com/muster/muster/internal/frontend/clientport]
          deny:
            - { pkg: github.com/muster/muster/server, desc: a front end is written against backend.Backend }
            - { pkg: github.com/muster/muster/internal/frontend, desc: front ends do not import each other }
    forbidigo:
      forbid:
        - { pattern: '^synctest\.Test$', msg: "use bubble.Test, which does not crash the race detector" }
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

run:
  allow-parallel-runners: true

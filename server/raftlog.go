package server

import "github.com/hashicorp/go-hclog"

// raftLogger lowers raft's running commentary to the debug level. The server
// reports elections, snapshots and absent members itself, once each.
type raftLogger struct{ hclog.Logger }

func newRaftLogger(logger hclog.Logger) hclog.Logger { return raftLogger{logger.Named("raft")} }

func (l raftLogger) Info(msg string, args ...any) { l.Debug(msg, args...) }
func (l raftLogger) Warn(msg string, args ...any) { l.Debug(msg, args...) }

func (l raftLogger) Error(msg string, args ...any) {
	switch msg {
	case "failed to make requestVote RPC", "failed to heartbeat to", "failed to appendEntries to",
		"failed to take snapshot", // takeSnapshot tries again, and its caller reports a real failure
		"failed to get log":       // a snapshot follows; damage is reported by the data directory
		l.Debug(msg, args...)
	default:
		l.Logger.Error(msg, args...)
	}
}

func (l raftLogger) With(args ...any) hclog.Logger { return raftLogger{l.Logger.With(args...)} }

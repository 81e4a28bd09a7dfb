package backend

import (
	"context"
	"io"

	pb "github.com/muster/muster/proto/muster/v1"
)

// ChunkBytes is the most of a file that one message carries.
const ChunkBytes = 512 << 10

// Files is a backend that also moves jobs' code, logs and outputs. Package
// transfer builds uploads of folders, logs and downloads on it.
type Files interface {
	Backend

	// PutCode stores an archive (see package codepack) on a majority of the
	// members. A job may name the result for the next five minutes.
	PutCode(ctx context.Context, archive io.ReaderAt, size int64) (*pb.JobCode, error)

	// GetCode writes the archive of a job that has not ended.
	GetCode(ctx context.Context, job string, to io.Writer) error

	// QueryFiles lists or reads a job's files on one node. If the node's agent
	// is connected to no member, the error is CODE_NODE_AWAY.
	QueryFiles(ctx context.Context, query *pb.FileQuery) (*pb.FileAnswer, error)
}

// AgentStream is a member's end of the connection on which an agent answers for its files.
type AgentStream interface {
	Send(*pb.RelayedQuery) error
	Recv() (*pb.RelayedAnswer, error)
}

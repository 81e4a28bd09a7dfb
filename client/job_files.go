package client

import (
	"context"
	"io"

	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/internal/job/codepack"
	"github.com/muster/muster/internal/job/transfer"
	pb "github.com/muster/muster/proto/muster/v1"
)

// ErrNodeAway means that the agent that has a job's files is connected to no member.
var ErrNodeAway = sentinel(pb.Code_CODE_NODE_AWAY, "the node's agent does not answer")

// The arguments of JobLogs and DownloadJob.
type (
	LogOptions      = transfer.LogOptions
	LogPiece        = transfer.LogPiece
	DownloadOptions = transfer.DownloadOptions
	Progress        = transfer.Progress
	Selection       = transfer.Selection
)

// SubmitFolder is SubmitJob for a job whose code is a local folder. What its
// .amlignore, or else its .gitignore, names is left out.
func (c *Client) SubmitFolder(ctx context.Context, spec *pb.JobSpec, folder string) (*pb.Job, error) {
	return transfer.Submit(ctx, c, spec, func(to io.Writer) error { return codepack.Pack(ctx, to, folder) }, c.SubmitJob)
}

// JobLogs passes a job's output to each, one log after another or as it is
// written. A change of member loses and repeats nothing. If a node is away, the
// error is ErrNodeAway and comes after the other nodes' logs.
func (c *Client) JobLogs(ctx context.Context, job string, opts LogOptions, each func(LogPiece) error) error {
	return transfer.Logs(c.ownCall(ctx), c, job, opts, each)
}

// DownloadJob copies a job's files to dir/rank-R/, and returns how far it got. A
// file takes its name only when it is whole, and one that is there already is skipped.
// The job's checkpoint_storage stands in for a node that is gone.
func (c *Client) DownloadJob(ctx context.Context, job, dir string, opts DownloadOptions) (Progress, error) {
	cluster := func() uint64 { id, _, _ := c.Identity(); return id }
	return transfer.Download(c.ownCall(ctx), c, cluster, job, dir, opts)
}

// ownCall hides the token of a call that the program is serving, which package
// package transfer would take for a front end's caller's.
func (c *Client) ownCall(ctx context.Context) context.Context {
	if c.relaying {
		return ctx
	}
	return metadata.NewIncomingContext(ctx, nil)
}

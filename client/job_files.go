package client

import (
	"context"
	"io"

	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/internal/jobs/codepack"
	"github.com/muster/muster/internal/jobs/jobfile"
	"github.com/muster/muster/internal/jobs/transfer"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// SubmitFolder is SubmitJob for a job whose code is a local folder. What its
// .amlignore, or else its .gitignore, names is left out, unless it is one of the
// job's inputs. So are job files that hold storage credentials.
func (c *Client) SubmitFolder(ctx context.Context, spec *pb.JobSpec, folder string) (*pb.Job, error) {
	options := codepack.Options{
		Inputs:   spec.GetInputs(),
		Withhold: func(_ string, content []byte) bool { return jobfile.HasCredentials(content) },
	}
	pack := func(to io.Writer) error { return codepack.Pack(ctx, to, folder, options) }
	return transfer.Submit(ctx, c, spec, pack, c.SubmitJob)
}

// LogOptions choose among a job's logs. The zero value is all that its latest attempt's nodes have.
type LogOptions struct {
	// Ranks, unless empty, selects only these ranks.
	Ranks []int
	// Node selects only one node, which may belong to an earlier attempt.
	Node string
	// Path is a file in the workspace to read instead, such as user_logs/service_NAME.txt.
	Path string
	// Tail, if set, is the number of lines from the end of each log to begin with.
	Tail *int
	// Follow waits for the job to start, and goes on through its restarts until it has ended.
	Follow bool
	// Note, if set, receives warnings that do not stop the reading.
	Note func(string)
}

// LogPiece is the next bytes of one log, as the job wrote them. It ends with a
// line unless that is very long, or its end is slow to come.
type LogPiece struct {
	Node string
	// Rank is -1 for output that does not belong to a single rank.
	Rank int
	Data []byte
}

// JobLogs passes a job's output to each, one log after another or as it is
// written. A change of member loses and repeats nothing. If a node is away, the
// error is ErrNodeAway and comes after the other nodes' logs.
func (c *Client) JobLogs(ctx context.Context, job string, opts LogOptions, each func(LogPiece) error) error {
	return transfer.Logs(ownCall(ctx), c, job, transfer.LogOptions(opts), func(piece transfer.LogPiece) error {
		return each(LogPiece(piece))
	})
}

// DownloadOptions choose among a job's files. The zero value is all that its latest attempt's nodes have.
type DownloadOptions struct {
	// Content is "models", "logs" (with user_logs), "result", or "all", which adds outputs and tensorboard.
	Content string
	// Ranks and Node are as in LogOptions.
	Ranks []int
	Node  string
	// Progress and Note, if set, are called one at a time. Note receives a message for each file that is left out.
	Progress func(DownloadProgress)
	Note     func(string)
	// Storage and Secrets, as in a JobSpec, say how to reach the job's checkpoint_storage
	// from here. By default that is as the job says, with the environment's credentials.
	Storage *pb.CheckpointStorage
	Secrets map[string]string
}

// DownloadProgress is how far a download has come.
type DownloadProgress struct {
	Files      int   `json:"files"`
	TotalFiles int   `json:"total_files"`
	Bytes      int64 `json:"bytes"`
	TotalBytes int64 `json:"total_bytes"`
}

// DownloadJob copies a job's files to dir/rank-R/, and returns how far it got. A
// file takes its name only when it is whole, and one that is there already is skipped.
// The job's checkpoint_storage is read in place of a node that is gone.
func (c *Client) DownloadJob(ctx context.Context, job, dir string, opts DownloadOptions) (DownloadProgress, error) {
	chosen := transfer.DownloadOptions{
		Selection: transfer.Selection{Content: opts.Content, Ranks: opts.Ranks, Node: opts.Node},
		Note:      opts.Note, Storage: opts.Storage, Secrets: opts.Secrets,
	}
	if opts.Progress != nil {
		chosen.Progress = func(p transfer.Progress) { opts.Progress(DownloadProgress(p)) }
	}
	cluster := func() uint64 { id, _, _ := c.Identity(); return id }
	done, err := transfer.Download(ownCall(ctx), c, cluster, job, dir, chosen)
	return DownloadProgress(done), err
}

// ownCall removes the metadata of any gRPC call that the program is serving. Package transfer would otherwise forward
// that call's token to the cluster, as it does for a front end.
func ownCall(ctx context.Context) context.Context { return metadata.NewIncomingContext(ctx, nil) }

// QueryFiles lists or reads a job's files on one node.
func (c *Client) QueryFiles(ctx context.Context, query *pb.FileQuery) (answer *pb.FileAnswer, err error) {
	err = c.CallFiles(ctx, func(ctx context.Context, files musterrpc.FileServiceClient) (err error) {
		answer, err = files.QueryFiles(ctx, query)
		return err
	})
	return answer, err
}

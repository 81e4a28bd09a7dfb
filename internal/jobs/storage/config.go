// Package storage reads and writes the files in a job's checkpoint_storage. It implements shared_fs itself. For the
// other types it runs muster-sync, so that no cloud's SDK is linked into muster.
package storage

import (
	"cmp"
	"fmt"
	"net/url"
	"path"
	"strings"

	"github.com/cespare/xxhash/v2"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Config is a valid checkpoint_storage block, and the credentials that came with it.
type Config struct {
	Block   *pb.CheckpointStorage
	Secrets map[string]string
	// Trusted says that the block comes from whoever runs this process, not from a job's submitter.
	Trusted bool
}

// String is where the keys begin, for people.
func (c Config) String() string {
	b := c.Block
	switch b.GetType() {
	case "shared_fs":
		return path.Join(b.GetHostPath(), c.Prefix())
	case "hdfs":
		first, _, _ := strings.Cut(b.GetHdfsUrl(), ";")
		_, host, _ := strings.Cut(first, "://")
		return "webhdfs://" + path.Join(host, c.Prefix())
	}
	scheme := map[string]string{"s3": "s3", "gcs": "gs", "azure": "az"}[b.GetType()]
	return scheme + "://" + path.Join(b.GetBucket(), b.GetContainer(), c.Prefix())
}

// Prefix is the folder that holds all keys, within the bucket, host_path or HDFS. It has no slash at either end.
func (c Config) Prefix() string {
	below := c.Block.GetStoragePath()
	if path.IsAbs(below) {
		below = strings.TrimPrefix(path.Clean(below), path.Clean(c.Block.GetHostPath()))
	} else if below != "" {
		host := path.Clean(c.Block.GetHostPath())
		below = strings.TrimPrefix(path.Join(host, below), host)
	}
	return path.Join("/", below, c.Block.GetPrefix(), c.Block.GetHdfsPath())[1:]
}

// Layout names a job's folders in storage.
type Layout struct {
	Cluster uint64
	Job     *pb.Job
}

// TensorBoard is the folder that all the job's nodes share for event files.
func (l Layout) TensorBoard() string { return l.trial("tensorboard") }

// Outputs holds a folder for each node. The serial keeps apart jobs that had the same id or trial.
func (l Layout) Outputs() string { return fmt.Sprint(l.trial("outputs"), "/", l.Job.GetSerial()) }

// Node holds a node's other files, under their names in its workspace. No other node writes there, so a late upload
// cannot replace a later attempt's files.
func (l Layout) Node(name string) string { return l.Outputs() + "/" + segment(name) }

// NodeFrom is the folder of a workspace that took over a job's files in the given attempt, on a node that had run the
// job before. Only one workspace ever writes to a folder. An attempt of zero gives Node.
func (l Layout) NodeFrom(name string, attempt uint32) string {
	if attempt == 0 {
		return l.Node(name)
	}
	return fmt.Sprint(l.Node(name), "@", attempt)
}

func (l Layout) trial(kind string) string {
	spec := l.Job.GetSpec()
	block := spec.GetCheckpointStorage()
	return fmt.Sprintf("%016x/%s/experiment/%s/trial/%s", l.Cluster, kind,
		segment(cmp.Or(block.GetExperiment(), spec.GetExperimentName(), "default")),
		segment(cmp.Or(block.GetTrial(), spec.GetId())))
}

// segment makes any text one part of a path that every type of storage takes.
func segment(name string) string {
	const maxBytes, hashBytes = 200, 17
	escaped := strings.ReplaceAll(url.QueryEscape(name), "+", "%20")
	if rest, dotted := strings.CutSuffix(escaped, "."); dotted { // "..", and what Azure would trim
		escaped = rest + "%2E"
	}
	if len(escaped) > maxBytes {
		return fmt.Sprintf("%s-%016x", escaped[:maxBytes-hashBytes], xxhash.Sum64String(name))
	}
	return escaped
}

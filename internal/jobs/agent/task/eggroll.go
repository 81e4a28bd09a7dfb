package task

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"google.golang.org/grpc"

	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/launch/membership"
	pb "github.com/muster/muster/proto/muster/v1"
)

// startName is where a rank's folder has startScript.
const startName = "_muster_start.py"

//go:embed eggroll_start.py
var startScript []byte

// deepspeed runs a job of Eggroll's API: one rank for each GPU, in a round as
// for pytorch. Each rank works in a folder of its own, with a copy of the code.
type deepspeed struct{}

func (deepspeed) ranks(t *task) []int {
	first := 0
	for _, peer := range t.Job.GetTasks()[:t.NodeRank] {
		first += len(peer.GetGpus())
	}
	return sequence(first, len(t.GPUs))
}

func (deepspeed) ports(*task) map[string]uint32 { return nil }

func (d deepspeed) run(ctx context.Context, t *task) error {
	for _, rank := range t.localRanks {
		if err := copyCode(t.Workspace, rank); err != nil {
			return fmt.Errorf("%s could not prepare the folder of rank %d: %w", t.name(), rank, err)
		}
	}
	// This store is for a script that uses Eggroll's store client directly. Its keys are deleted with the round's.
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	t.atEnd(func() { _ = listener.Close() })
	var serving sync.Once
	return t.runInRound(ctx, len(t.localRanks), func(round *membership.Round, localRank int) process {
		serving.Do(func() {
			server := grpc.NewServer(grpc.MaxRecvMsgSize(request.MaxBytes))
			store := t.Client.WithPrefix(keyPrefix).WithPrefix(round.GetNamespace()).WithFence(round.GetFence())
			t.Frontends.RegisterEggrollStore(server, store.Confined())
			go func() { _ = server.Serve(listener) }()
			t.atEnd(server.Stop)
		})
		return d.process(t, round, localRank, listener.Addr().(*net.TCPAddr))
	})
}

func (deepspeed) process(t *task, round *membership.Round, localRank int, store *net.TCPAddr) process {
	rank, job := round.Rank(localRank), t.spec.GetDistribution()
	folder := func(name string) string { return t.Workspace.Folder(rank, name) }
	p := t.rankProcess(rank, append(round.Env(localRank),
		setting("TORCHELASTIC_RESTART_COUNT", t.attempt()-1),
		setting("LOCAL_SIZE", len(t.localRanks)),
		setting("CROSS_RANK", t.NodeRank),
		setting("CROSS_SIZE", len(t.peers)),
		setting("EGGROLL_DEEPSPEED_STORE_HOST", store.IP),
		setting("EGGROLL_DEEPSPEED_STORE_PORT", store.Port),
		setting("EGGROLL_DEEPSPEED_STORE_PREFIX", t.spec.GetId()),
		setting("EGGROLL_CONTAINER_DIR", folder("")),
		setting("EGGROLL_CONTAINER_MODELS_DIR", folder(workspace.Models)),
		setting("EGGROLL_CONTAINER_LOGS_DIR", folder(workspace.Logs)),
		setting("EGGROLL_DEEPSPEED_CONTAINER_MODELS_DIR", folder(workspace.Models)),
		setting("EGGROLL_DEEPSPEED_CONTAINER_LOGS_DIR", folder(workspace.Logs)),
		setting("EGGROLL_DEEPSPEED_CONTAINER_RESULT_DIR", folder(workspace.Result)),
	)...)
	python := cmp.Or(job.GetOptions()[pb.EggrollPythonOption], "python")
	words := append([]string{python, "-u", startName, job.GetOptions()[pb.EggrollScriptOption]}, job.GetArguments()...)
	// The shell finds the interpreter on the job's PATH.
	p.command = t.sandbox.Command(folder(""), append(shell(`exec -- "$@"`), slices.Insert(words, 0, "muster")...))
	p.defaults = round.DefaultEnv()
	p.dir = folder("")
	p.stdout = filepath.Join(folder(workspace.Logs), "stdout.log")
	p.stderr = filepath.Join(folder(workspace.Logs), "stderr.log")
	return p
}

// copyCode copies the code to a rank's folder, unless an earlier attempt has. The start script is written last, so a
// folder without it holds no work.
func copyCode(w workspace.Dir, rank int) error {
	dir := w.Folder(rank, "")
	script := filepath.Join(dir, startName)
	if _, err := os.Lstat(script); err != nil {
		if err := os.RemoveAll(dir); err != nil {
			return err
		}
		if err := os.CopyFS(dir, os.DirFS(w.Code())); err != nil {
			return err
		}
	}
	return cmp.Or(w.Prepare(rank), os.WriteFile(script, startScript, 0o644))
}

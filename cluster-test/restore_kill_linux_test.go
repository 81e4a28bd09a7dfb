package clustertest

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

// atEverySystemCall runs cmd to its end, and calls stopped whenever one of its threads is held
// at the entry or exit of a system call. The files are then as SIGKILL would leave them.
func atEverySystemCall(t *testing.T, cmd *exec.Cmd, stopped func()) {
	t.Helper()
	runtime.LockOSThread() // only the thread that started it may trace it
	defer runtime.UnlockOSThread()
	cmd.SysProcAttr = &syscall.SysProcAttr{Ptrace: true, Setpgid: true}
	require.NoError(t, cmd.Start())
	pid := cmd.Process.Pid
	defer func() { _, _ = cmd.Process.Kill(), cmd.Process.Release() }()
	const systemCall = syscall.SIGTRAP | 0x80
	for first := true; ; first = false {
		var status syscall.WaitStatus
		thread, err := syscall.Wait4(-pid, &status, syscall.WALL, nil)
		require.NoError(t, err)
		if first {
			require.NoError(t, syscall.PtraceSetOptions(pid, syscall.PTRACE_O_TRACECLONE|syscall.PTRACE_O_TRACESYSGOOD))
		}
		signal := 0
		switch stop := status.StopSignal(); {
		case !status.Stopped() && thread == pid:
			require.Zero(t, status.ExitStatus(), "exit status of %s", cmd)
			return
		case !status.Stopped():
			continue
		case stop == systemCall:
			stopped()
		case stop != syscall.SIGTRAP && stop != syscall.SIGSTOP: // those two come of the tracing
			signal = int(stop)
		}
		_ = syscall.PtraceSyscall(thread, signal) // it fails if the process is exiting
	}
}

// tree is what a directory holds, by relative path.
type tree map[string]treeFile

// treeFile leaves out what lies beyond treeFileBytes, where a small log has only its allocated zeros.
type treeFile struct {
	dir  bool
	head string
	size int64
}

const treeFileBytes = 128 << 10

// readTree reports false if a file vanished under it, which another thread's system call may cause.
func readTree(t *testing.T, root string, buffer []byte) (tree, bool) {
	found := tree{}
	err := filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		name := strings.TrimPrefix(path, root)
		if found[name] = (treeFile{dir: true}); info.IsDir() {
			return nil
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		n, _ := file.ReadAt(buffer, 0)
		found[name] = treeFile{head: string(buffer[:n]), size: info.Size()}
		return nil
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil, false
	}
	require.NoError(t, err)
	return found, true
}

func (tr tree) write(t *testing.T, root string) {
	for _, name := range slices.Sorted(maps.Keys(tr)) {
		if file, path := tr[name], root+name; file.dir {
			require.NoError(t, os.MkdirAll(path, 0o700))
		} else {
			require.NoError(t, os.WriteFile(path, bytes.TrimRight([]byte(file.head), "\x00"), 0o600))
			require.NoError(t, os.Truncate(path, file.size))
		}
	}
}

// atEveryStep runs cmd once. Then it puts each state that root passed through back in turn, and calls check.
func atEveryStep(t *testing.T, root string, cmd *exec.Cmd, check func(last bool)) {
	var states []tree
	buffer := make([]byte, treeFileBytes)
	atEverySystemCall(t, cmd, func() {
		if now, whole := readTree(t, root, buffer); whole && (states == nil || !maps.Equal(now, states[len(states)-1])) {
			states = append(states, now)
		}
	})
	t.Logf("%d steps", len(states))
	require.Greater(t, len(states), 15)
	var state tree
	defer func() {
		if t.Failed() {
			t.Logf("the step had left %v", slices.Sorted(maps.Keys(state)))
		}
	}()
	for i := range states {
		state = states[i]
		require.NoError(t, os.RemoveAll(root))
		state.write(t, root)
		check(i == len(states)-1)
	}
}

// smallCluster returns a stopped member with one key and a queued job, and a backup of it.
func smallCluster(t *testing.T, logStore string) (config server.Config, backup string) {
	c := startCluster(t, 1, "--log-store", logStore)
	store, member := c.client(), c.Members[0]
	require.NoError(t, store.Set(testContext(t), "k", []byte("v")))
	lease, err := store.Grant(testContext(t), 10*testTimeout)
	require.NoError(t, err)
	_, err = agentcalls.RegisterNode(testContext(t), store, &pb.NodeSpec{Name: "node", Address: "127.0.0.1"}, lease)
	require.NoError(t, err)
	_, err = store.DrainNode(testContext(t), &pb.DrainNode{Name: "node"})
	require.NoError(t, err)
	file, src := jobFolder(t, "name: queued\ncommand: sh run.sh\n")
	require.NoError(t, os.WriteFile(filepath.Join(src, "run.sh"), []byte("true"), 0o600))
	start(t, c.muster("job", "submit", file)).succeed()
	backup = filepath.Join(t.TempDir(), "backup")
	start(t, c.muster("snapshot", "save", backup)).succeed()
	require.NoError(t, member.Terminate(testContext(t)))
	return server.Config{
		Name: member.Name, DataDir: member.DataDir, LogStore: logStore,
		InitialCluster: []server.Peer{{Name: member.Name, URLs: []string{"http://" + member.PeerAddr}}},
	}, backup
}

// serveSmallCluster returns why a member refuses the directory. If it does not, it must serve all of smallCluster's data.
func serveSmallCluster(t *testing.T, config server.Config) (refusal error) {
	member, err := server.Start(testContext(t), config)
	if err != nil {
		return err
	}
	defer member.Close()
	eventually(t, "the member serves", func() bool {
		response, err := member.Do(testContext(t), ops.Batch(ops.Get([]byte("k"))))
		if err == nil {
			require.Equal(t, "v", string(ops.Found(ops.First(response)).GetValue()))
		}
		return err == nil
	})
	require.NoError(t, member.GetCode(testContext(t), "queued", new(bytes.Buffer)))
	return nil
}

func TestARestoreKilledAtAnyStepIsRefusedUntilItIsRunAgain(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	for logStore, directory := range map[string]string{"wal": "new", "bolt": "empty"} {
		t.Run(logStore+" in a directory that is "+directory, func(t *testing.T) {
			t.Parallel()
			config, backup := smallCluster(t, logStore)
			root := t.TempDir()
			if config.DataDir = filepath.Join(root, "data"); directory == "empty" {
				require.NoError(t, os.Mkdir(config.DataDir, 0o700))
			}
			restore := muster(t, "snapshot", "restore", backup, "--data-dir", config.DataDir, "--log-store", logStore,
				"--name", config.Name, "--initial-cluster", config.Name+"="+config.InitialCluster[0].URLs[0])
			atEveryStep(t, root, restore, func(last bool) {
				names, err := os.ReadDir(config.DataDir)
				if untouched := len(names) == 0 && (err != nil) == (directory == "new"); !untouched && !last {
					require.ErrorContains(t, serveSmallCluster(t, config), "'muster snapshot restore' was cut short")
				}
				if !last {
					_, _, err = server.Restore(config, server.RestoreOptions{File: backup})
					require.NoError(t, err)
				}
				require.NoError(t, serveSmallCluster(t, config))
			})
		})
	}
}

func TestARecoveryKilledAtAnyStepLosesNothing(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	for _, logStore := range []string{"wal", "bolt"} {
		t.Run(logStore, func(t *testing.T) {
			t.Parallel()
			config, _ := smallCluster(t, logStore)
			atEveryStep(t, config.DataDir, muster(t, "recover", "--data-dir", config.DataDir), func(last bool) {
				// Until it has changed anything that counts, the member is the old one.
				if refusal := serveSmallCluster(t, config); refusal != nil {
					require.ErrorContains(t, refusal, "'muster recover' was cut short")
					require.False(t, last)
				}
				survivor, err := server.OpenSurvivor(config.DataDir)
				require.NoError(t, err)
				_, err = survivor.Recover()
				require.NoError(t, err)
				require.NoError(t, serveSmallCluster(t, config))
			})
		})
	}
}

func TestARestoreKilledWhileItReadsTheBackupIsRefused(t *testing.T) {
	t.Parallel()
	// Opening a pipe that nobody writes to never ends.
	backup, dir := filepath.Join(t.TempDir(), "backup"), filepath.Join(t.TempDir(), "data")
	require.NoError(t, syscall.Mkfifo(backup, 0o600))
	restore := start(t, muster(t, "snapshot", "restore", backup, "--data-dir", dir))
	eventually(t, "the directory is made", func() bool { _, err := os.Stat(dir); return err == nil })
	restore.Kill()
	for _, state := range []string{"new", "existing"} {
		refused := run(t, muster(t, "serve", "--data-dir", dir, "--initial-cluster-state", state,
			"--listen-client-urls", "http://"+freeAddr(t), "--listen-peer-urls", "http://"+freeAddr(t)))
		require.NotZero(t, refused.status)
		require.Contains(t, refused.stderr, "'muster snapshot restore' was cut short")
	}
}

package main

import (
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"github.com/muster/muster/internal/tools/bench"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/ports"
	"github.com/muster/muster/internal/util/wake"
)

func (c cluster) start(name string, env []string, command ...string) (*testbed.Process, error) {
	cmd := exec.Command(command[0], command[1:]...)
	log := filepath.Join(c.dir, name+".log")
	cmd.Env = slices.Concat(testbed.Environ(), env, []string{"PYTHONUNBUFFERED=1", "OMP_NUM_THREADS=1"})
	return testbed.StartSharingCPU(cmd, log, log)
}

const serveTCPStore = `
import signal, sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, wait_for_workers=False)
signal.pause()`

// withTCPStore runs do against muster's proxy or, on the peer's side, PyTorch's own server.
func (c cluster) withTCPStore(do func(addr string) ([]float64, error)) ([]float64, error) {
	port, err := ports.Reserve()
	if err != nil {
		return nil, err
	}
	defer port.Release()
	command := []string{
		c.muster, "proxy", "--torch", port.Addr, "--namespace", "bench", "--endpoints",
		strings.Join(c.Endpoints(), ","),
	}
	if c.peer {
		c.KillAll() // it needs no cluster
		_, number, _ := net.SplitHostPort(port.Addr)
		command = []string{c.python, "-c", serveTCPStore, number}
	}
	server, err := c.start("store", nil, command...)
	if err != nil {
		return nil, err
	}
	defer server.Kill()
	for {
		if conn, err := net.Dial("tcp", port.Addr); err == nil {
			_ = conn.Close()
			return do(port.Addr)
		}
		if server.Exited() || !wake.After(c.ctx, 20*time.Millisecond) {
			return nil, fmt.Errorf("%s did not listen:\n%s", server, server.Output())
		}
	}
}

func tcpstoreBarrier(c cluster) ([]float64, error) {
	return c.withTCPStore(func(addr string) ([]float64, error) {
		options := c.options(8192, time.Minute)
		options.Protocol, options.Endpoints, options.Rounds = bench.TCPStore, []string{addr}, 5
		result, err := bench.Run(c.ctx, "barrier", options)
		return []float64{result.P50Millis}, err
	})
}

// survivorsTrainAgain kills the last of three nodes, launcher and rank at once.
// torchrun gets a store that is not on any of them, and the setting without
// which it often does not recover at all.
func survivorsTrainAgain(c cluster) ([]float64, error) {
	script := []string{"examples/train.py", "--steps=1000000", "--step-seconds=0.02"}
	job := []string{"--rdzv-id=bench", "--nnodes=2:3", "--nproc-per-node=1", "--max-restarts=3"}
	if !c.peer {
		launcher := []string{c.muster, "run", "--endpoints", strings.Join(c.Endpoints(), ",")}
		return c.timeRecovery(nil, slices.Concat(launcher, job, []string{"--", c.python}, script))
	}
	return c.withTCPStore(func(addr string) ([]float64, error) {
		launcher := []string{
			c.python, "-m", "torch.distributed.run", "--local-addr=127.0.0.1",
			"--rdzv-backend=c10d", "--rdzv-conf=is_host=0", "--rdzv-endpoint=" + addr,
		}
		return c.timeRecovery([]string{"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"}, slices.Concat(launcher, job, script))
	})
}

func (c cluster) timeRecovery(env, command []string) ([]float64, error) {
	nodes := make([]*testbed.Process, 3)
	for i := range nodes {
		node, err := c.start(fmt.Sprint("node", i), env, command...)
		if err != nil {
			return nil, err
		}
		defer killTree(node)
		nodes[i] = node
	}
	awaitTraining := func(nodes []*testbed.Process) error {
		for _, node := range nodes {
			if _, err := node.WaitLine(c.ctx,
				regexp.MustCompile(fmt.Sprintf(`rank \d of %d starts`, len(nodes)))); err != nil {
				return err
			}
		}
		return nil
	}
	if err := awaitTraining(nodes); err != nil {
		return nil, err
	}
	killTree(nodes[2])
	began := time.Now()
	err := awaitTraining(nodes[:2])
	return []float64{time.Since(began).Seconds()}, err
}

// killTree also ends a launcher's ranks, which are in process groups of their own.
func killTree(launcher *testbed.Process) {
	if launcher.Exited() {
		return
	}
	launcher.Signal(syscall.SIGSTOP)
	all, _ := procfs.AllProcs()
	for _, process := range all {
		if stat, err := process.Stat(); err == nil && stat.PPID == launcher.PID() {
			_ = syscall.Kill(process.PID, syscall.SIGKILL)
		}
	}
	launcher.Kill()
}

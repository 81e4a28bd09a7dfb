package task

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/muster/muster/internal/util/machine"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// mpi runs Open MPI's mpirun on the first node. In place of ssh, mpirun calls a
// script that leaves each daemon's command in a file. The task puts that in the
// store, and each node's task starts its own daemon, which starts the node's ranks.
// So every rank descends from its own agent, and the script needs no credentials.
type mpi struct{}

const (
	// mpiShim is called with a host and a command.
	mpiShim = `daemon=$(dirname "$0")/$1; shift; printf '%s\n' "$*" >"$daemon.part" && mv "$daemon.part" "$daemon"`
	// mpiRank is mpirun's one command. The paths in a rank's script are its own node's.
	mpiRank = `exec /bin/bash "$MUSTER_MPI_DIR/rank$OMPI_COMM_WORLD_RANK"`

	// mpiBegun is the file in which each rank that begins notes its process group.
	mpiBegun = "begun"
)

// mpiHost is the name by which mpirun knows a node. With real names, mpirun would start no daemon on its own host, and
// only one for two agents that share a host.
func mpiHost(node int) string { return fmt.Sprint("muster-node", node) }

func (mpi) ranks(t *task) []int { return sequence(t.NodeRank*t.perNode(), t.perNode()) }

func (mpi) ports(t *task) map[string]uint32 { return plain{}.ports(t) }

func (d mpi) run(ctx context.Context, t *task) error {
	if err := d.writeRankScripts(t); err != nil {
		return err
	}
	if t.NodeRank != 0 {
		if err := d.startDaemon(ctx, t); err != nil {
			return err
		}
		return t.runWork(ctx)
	}

	launcher, err := d.launcher(t)
	if err != nil {
		return err
	}
	mpirun, err := t.start(launcher)
	if err != nil {
		return err
	}
	if err := d.publishDaemons(ctx, t, mpirun); err != nil {
		return err
	}
	if err := d.startDaemon(ctx, t); err != nil {
		return err
	}
	if _, err := t.startWork(); err != nil {
		return err
	}
	return mpirun.wait(ctx)
}

func (d mpi) writeRankScripts(t *task) error {
	command := shell(t.expand(t.spec.GetCommand())) // its daemon is in the sandbox already
	for _, rank := range d.ranks(t) {
		env := append(t.rankEnvironment(rank),
			setting("MASTER_ADDR", t.peers[0].GetAddress()),
			setting("MASTER_PORT", t.peers[0].GetStatus().GetPorts()[masterPort]),
			setting("AZ_BATCH_MASTER_NODE", t.endpoint(0, masterPort)),
		)
		if d.sharesHost(t) { // segments in /dev/shm are named by host and local rank, and would clash
			env = append(env, setting("OMPI_MCA_btl_vader_backing_directory", t.scratch),
				setting("OMPI_MCA_btl_sm_backing_directory", t.scratch))
		}
		output := filepath.Join(t.scratch, fmt.Sprint("output", rank))
		if err := t.pipeToLog(output, t.Workspace.Log(rank)); err != nil {
			return err
		}
		script := fmt.Sprintf("echo $$ >>%s\nexec >>%s 2>&1\ncd %s || exit\nexport %s\nexec %s\n",
			quote(filepath.Join(t.scratch, mpiBegun)), quote(output), quote(t.Workspace.Code()), quote(env...),
			quote(command...))
		if err := os.WriteFile(filepath.Join(t.scratch, fmt.Sprint("rank", rank)), []byte(script), 0o600); err != nil {
			return err
		}
	}
	return nil
}

func (mpi) sharesHost(t *task) bool {
	own, _ := netip.ParseAddr(t.address())
	return slices.ContainsFunc(t.peers, func(peer *pb.Task) bool {
		return peer.GetNode() != t.name() && (peer.GetAddress() == t.address() || own.IsLoopback())
	})
}

func (d mpi) launcher(t *task) (process, error) {
	shim := filepath.Join(t.scratch, "rsh")
	if err := os.WriteFile(shim, []byte(mpiShim), 0o600); err != nil {
		return process{}, err
	}
	hosts := make([]string, len(t.peers))
	for i := range hosts {
		hosts[i] = fmt.Sprint(mpiHost(i), ":", t.perNode())
	}
	return process{
		name: "mpirun",
		// Binding would put the ranks of every job on a node on its first cores.
		command: t.isolated([]string{
			"mpirun", "--allow-run-as-root", "--host", strings.Join(hosts, ","),
			"-n", fmt.Sprint(len(hosts) * t.perNode()),
			"--map-by", "slot", "--bind-to", "none", "--wdir", "/", "/bin/sh", "-c", mpiRank,
		}),
		defaults: d.networkDefaults(t),
		env: []string{
			// Open MPI 4 reads the first of each pair, and 5 the second.
			"OMPI_MCA_plm=rsh", "PRTE_MCA_plm=ssh",
			"OMPI_MCA_plm_rsh_agent=/bin/sh " + shim, "PRTE_MCA_plm_ssh_agent=/bin/sh " + shim,
			"OMPI_MCA_plm_rsh_no_tree_spawn=1", "PRTE_MCA_plm_ssh_no_tree_spawn=1",
			"OMPI_MCA_orte_leave_session_attached=1", "PRTE_MCA_prte_leave_session_attached=1",
			"OMPI_MCA_if_base_do_not_resolve=1", "PRTE_MCA_prte_do_not_resolve=1",
		},
	}, nil
}

// networkDefaults keeps Open MPI to the nodes' subnet, if they share one. It would
// also try the likes of docker0, which has one address on every host, and hang.
func (mpi) networkDefaults(t *task) []string {
	own, _ := netip.ParseAddr(t.address())
	_, subnet, _ := machine.InterfaceWith(own) // with none, Open MPI chooses
	for _, peer := range t.peers {
		if address, _ := netip.ParseAddr(peer.GetAddress()); !subnet.Contains(address) || !address.Is4() {
			return nil
		}
	}
	// Open MPI refuses to be given both lists.
	excludes := func(s string) bool { return strings.Contains(s, "_if_exclude=") }
	if slices.ContainsFunc(t.environment(process{}), excludes) {
		return nil
	}
	return []string{
		setting("OMPI_MCA_oob_tcp_if_include", subnet), setting("PRTE_MCA_prte_if_include", subnet),
		setting("OMPI_MCA_btl_tcp_if_include", subnet),
	}
}

func (mpi) publishDaemons(ctx context.Context, t *task, mpirun *group) error {
	commands := map[string][]byte{}
	err := poll(ctx, func() (bool, error) {
		for len(commands) < len(t.peers) {
			host := mpiHost(len(commands))
			command, err := os.ReadFile(filepath.Join(t.scratch, host))
			if errors.Is(err, fs.ErrNotExist) {
				break
			} else if err != nil {
				return false, err
			}
			commands[host] = command
		}
		if wake.Closed(mpirun.Done()) {
			return false, cmp.Or(mpirun.wait(ctx),
				fmt.Errorf("mpirun on %s ended without asking for its daemons; it must be Open MPI's", t.name()))
		}
		return len(commands) == len(t.peers), nil
	})
	if err != nil {
		return err
	}
	return t.publish(ctx, commands)
}

func (mpi) startDaemon(ctx context.Context, t *task) error {
	command, err := t.store().WaitGet(ctx, mpiHost(t.NodeRank))
	if err != nil {
		return err
	}
	daemon, err := t.startHelper(ctx, process{
		name: "Open MPI's daemon", command: t.isolated(shell(string(command.Value))),
		env: []string{setting("MUSTER_MPI_DIR", t.scratch)},
	})
	if err != nil {
		return err
	}
	// On SIGTERM, mpirun and its daemons kill the ranks within seconds. Without it, they exit when the ranks have.
	t.windDown = func(grace context.Context) {
		begun, _ := os.ReadFile(filepath.Join(t.scratch, mpiBegun)) // there may be none yet
		var groups []int
		for field := range strings.FieldsSeq(string(begun)) {
			group, _ := strconv.Atoi(field)
			groups = append(groups, group)
		}
		if len(groups) > 0 {
			daemon.InterruptGroups(syscall.SIGTERM, groups)
			_ = daemon.Stop(grace) // the task's end tries again
		}
	}
	return nil
}

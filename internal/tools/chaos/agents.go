package chaos

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/tools/chaos/check"
)

// agentCount is how many agents each load has.
const agentCount = 3

// An agentLoad runs jobs beside the workloads, and judges them. It must be closed once start has been called.
type agentLoad interface {
	start(ctx, starting context.Context) error
	hasEnough() bool
	finish(ctx context.Context) []check.Finding
	close()
}

// fleet is what the loads share: real agents, whose jobs append to a ledger, and the loops that drive them.
type fleet struct {
	*run
	store  *client.Client
	ledger string
	agents []*helper
	// The loops end with ctx.
	ctx   context.Context
	abort context.CancelFunc
	loops sync.WaitGroup
}

// startAgents calls the agents NAME1, NAME2 and so on, and waits until they have registered.
func (f *fleet) startAgents(ctx, starting context.Context, name, visibleGPUs string, flags ...string) (err error) {
	f.ctx, f.abort = context.WithCancel(ctx)
	f.ledger = filepath.Join(f.Dir, name+".ledger")
	if f.store, err = client.New(client.Config{Endpoints: f.cluster.Endpoints()}); err != nil {
		return err
	}
	for i := range agentCount {
		node := fmt.Sprint(name, i+1)
		agent, err := f.startHelper(node, []string{"CUDA_VISIBLE_DEVICES=" + visibleGPUs}, append([]string{
			"agent", "--name=" + node, "--work-dir=" + filepath.Join(f.Dir, node),
			"--endpoints=" + strings.Join(f.cluster.Endpoints(), ","),
		}, flags...)...)
		if err != nil {
			return err
		}
		f.agents = append(f.agents, agent)
		if _, err := agent.await(starting, "registered"); err != nil {
			return err
		}
	}
	return nil
}

func (f *fleet) readLedger() string {
	text, _ := os.ReadFile(f.ledger) // without it, no job has run
	return string(text)
}

// close may be called again.
func (f *fleet) close() {
	f.abort()
	f.loops.Wait()
	for _, agent := range f.agents {
		agent.stop()
	}
	if f.store != nil {
		_ = f.store.Close() // nothing more is asked of it
	}
}

package task

import "context"

// plain runs the command once on each node, with a port on the first at which they can meet.
type plain struct{}

const masterPort = "master"

func (plain) ranks(t *task) []int { return []int{t.NodeRank} }

func (plain) ports(t *task) map[string]uint32 {
	if t.NodeRank != 0 {
		return nil
	}
	return map[string]uint32{masterPort: 0}
}

func (plain) run(ctx context.Context, t *task) error {
	first := t.peers[0]
	return t.runWork(ctx, t.rankProcess(t.NodeRank,
		setting("MASTER_ADDR", first.GetAddress()), setting("MASTER_PORT", first.GetStatus().GetPorts()[masterPort])))
}

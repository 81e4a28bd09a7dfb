package membership

import (
	"fmt"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// The cluster refuses longer texts, and keeps no more failures.
const (
	maxReasonBytes      = 1 << 10
	maxLastLinesBytes   = 4 << 10
	maxReportedFailures = 8
)

// clip returns valid UTF-8 from the start of text, and clipFront from its end.
func clip(text string, limit int) string {
	text = strings.ToValidUTF8(text, "\uFFFD")
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}

func clipFront(text string, limit int) string {
	text = strings.ToValidUTF8(text, "\uFFFD")
	return strings.ToValidUTF8(text[max(len(text)-limit, 0):], "")
}

// lastLines quotes the output of the first failure, to follow a sentence.
func lastLines(failures []*pb.RankFailure) string {
	if len(failures) == 0 || failures[0].GetLastLines() == "" {
		return ""
	}
	const margin = "\n  | "
	return fmt.Sprintf("\nthe last lines of rank %d:%s%s", failures[0].GetRank(), margin,
		strings.ReplaceAll(failures[0].GetLastLines(), "\n", margin))
}

func (r *Round) describeRanks() string {
	if last := r.node.cfg.Ranks - 1; last > 0 {
		return fmt.Sprintf("ranks %d-%d", r.Rank(0), r.Rank(last))
	}
	return fmt.Sprint("rank ", r.Rank(0))
}

// notifyChanges reports changes in the view to the user, between rounds.
func (n *Node) notifyChanges() {
	state, e := n.view.GetState(), n.view.GetEnding()
	if n.view == nil || state != pb.RunState_RUN_STATE_FORMING && state != pb.RunState_RUN_STATE_RUNNING {
		return
	}
	if e.GetRound() > n.notified.ending {
		n.notified.ending = e.GetRound()
		n.notifyf("round %d ended: %s%s", e.GetRound(), e.GetSummary(), lastLines(e.GetFailures()))
	}
	var status string
	switch role := n.view.GetRole(); {
	case role == pb.NodeRole_NODE_ROLE_SITTING_OUT:
		status = "this node sits out: " + n.view.GetReason()
	case role == pb.NodeRole_NODE_ROLE_WAITING && state == pb.RunState_RUN_STATE_RUNNING:
		status = fmt.Sprintf("run %q is under way; waiting as a spare", n.cfg.RunID)
		if n.cfg.MinNodes < n.cfg.MaxNodes {
			status += ", unless it can grow"
		}
	case role == pb.NodeRole_NODE_ROLE_WAITING:
		status = fmt.Sprintf("joined run %q; waiting for the round to form", n.cfg.RunID)
	}
	if status != "" && status != n.notified.status {
		n.notified.status = status
		n.cfg.Notify(status)
	}
}

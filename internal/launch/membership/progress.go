package membership

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Inspector says whether one of this node's ranks has exited, whether the system has stopped it, as SIGSTOP does,
// and what it wrote last.
type Inspector func(localRank int) (exited, frozen bool, lastLines string)

// progress is the files that a round's ranks touch.
type progress struct {
	dir   string
	clock *awake.Clock

	mu      sync.Mutex
	inspect Inspector
	started touch
	ranks   []touch
}

// touch is when a rank last touched its file. It is zero before the first time.
type touch struct {
	modified time.Time // by the file, to compare ranks
	noticed  time.Time // by the node's clock, to time out
}

// untouched is the time on a new progress file.
var untouched = time.Unix(0, 0)

func newProgress(count int, clock *awake.Clock) (*progress, error) {
	dir, err := os.MkdirTemp("", "muster-progress-")
	p := &progress{dir: dir, clock: clock, ranks: make([]touch, count)}
	for i := 0; i < count && err == nil; i++ {
		if err = os.WriteFile(p.file(i), nil, 0o600); err == nil {
			err = os.Chtimes(p.file(i), untouched, untouched)
		}
	}
	if err != nil {
		_ = os.RemoveAll(dir)
		return nil, fmt.Errorf("make the progress files: %w", err)
	}
	return p, nil
}

func (p *progress) file(localRank int) string {
	return filepath.Join(p.dir, fmt.Sprint("rank-", localRank))
}

// WatchProgress ends the round when a rank stops touching its progress file.
// Call it once the ranks have started; without a progress timeout it does nothing.
//
// Start-up is slower than any step, so a rank that is not frozen has as long as
// the join timeout for its first touch. Time out of the cluster's reach does not
// count, since a rank may be waiting for the store, and nor does time in which this
// process was not running.
func (r *Round) WatchProgress(inspect Inspector) {
	p, n := r.progress, r.node
	if p == nil {
		return
	}
	p.mu.Lock()
	p.inspect = inspect
	p.started = touch{time.Now(), p.clock.Now()}
	p.mu.Unlock()

	timeout := n.cfg.ProgressTimeout
	n.tasks.Go(func() {
		for wake.After(n.life, min(max(timeout/10, 10*time.Millisecond), time.Second)) {
			since, trouble := n.contact.state()
			switch {
			case wake.Closed(r.decided) || wake.Closed(r.ended):
				return
			case p.overdue(timeout, max(timeout, n.cfg.JoinTimeout)) && trouble == nil && p.clock.Since(since) >= timeout:
				if stalls := r.stalls(); len(stalls) > 0 {
					r.conclude(&pb.ReportRound{Failures: stalls})
				}
			}
		}
	})
}

func (p *progress) readFiles() {
	for i := range p.ranks {
		info, err := os.Stat(p.file(i))
		if err == nil && !info.ModTime().Equal(untouched) && !info.ModTime().Equal(p.ranks[i].modified) {
			p.ranks[i] = touch{info.ModTime(), p.clock.Now()}
		}
	}
}

func (p *progress) overdue(timeout, firstTimeout time.Duration) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.readFiles()
	for i, last := range p.ranks {
		starting := last.noticed.IsZero()
		if starting {
			last = p.started
		}
		if idle := p.clock.Since(last.noticed); idle >= timeout {
			if exited, frozen, _ := p.inspect(i); !exited && (!starting || frozen || idle >= firstTimeout) {
				return true
			}
		}
	}
	return false
}

// stalls describes every rank that is still running. When one hangs its peers soon do
// too, so the cluster decides which stopped first.
func (r *Round) stalls() (failures []*pb.RankFailure) {
	p := r.progress
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.inspect == nil {
		return nil
	}
	p.readFiles()
	for i, last := range p.ranks {
		exited, frozen, lastLines := p.inspect(i)
		if exited {
			continue
		}
		if last.noticed.IsZero() {
			last = p.started
		}
		idle := p.clock.Since(last.noticed).Round(100 * time.Millisecond)
		kind, what := pb.RankFailure_KIND_STALLED, fmt.Sprint("made no progress for ", idle)
		if frozen {
			kind, what = pb.RankFailure_KIND_FROZEN, "was stopped by a signal and "+what
		}
		stall := ranks.Failure{Exit: ranks.Exit{What: what, At: last.modified}, Index: i, LastLines: lastLines}
		failures = append(failures, r.describe(kind, stall))
	}
	return failures
}

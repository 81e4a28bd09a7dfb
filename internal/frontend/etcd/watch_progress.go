package etcd

import (
	"maps"
	"slices"
	"time"

	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// progressRetry is the delay before asking again after a progress report that was not recent enough.
const progressRetry = 20 * time.Millisecond

// answerProgress answers progress requests. All those that arrive while it is busy share the next answer.
func (s *watchStream) answerProgress() {
	for s.progressWanted.Wait(s.ctx) {
		revision, err := s.localRevision(s.ctx)
		if err != nil {
			s.end(err)
			return
		}
		s.reportProgress(revision)
	}
}

// reportProgress sends one progress response for all watchers, at the given revision or a later one.
//
// The client resumes every watcher from that revision. So no watcher may be behind it, which would lose events, or
// ahead of it, which would repeat them. Watchers advance independently, and under load are never at the same revision
// by chance. So first all catch up, without holding any back; then, briefly, those ahead wait for the rest.
func (s *watchStream) reportProgress(revision int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.latest = max(s.latest, revision)
	s.awaitWatchers(revision)
	for w := range s.live {
		revision = max(revision, w.through)
	}
	if revision > s.latest { // a watcher starts in the future
		return
	}
	s.ceiling = revision
	s.awaitWatchers(revision)
	if len(s.live) > 0 {
		s.send(revision, &etcdpb.WatchResponse{WatchId: noWatcher})
	}
	s.ceiling = 0
	s.lifted.Broadcast()
}

// awaitWatchers returns once every currently live watcher has reached a revision or finished. All watchers finish when
// the stream ends.
func (s *watchStream) awaitWatchers(revision int64) {
	watchers := slices.Collect(maps.Keys(s.live))
	for _, w := range watchers {
		if w.through < revision {
			w.wanted = revision
			w.source.RequestProgress()
		}
	}
	for _, w := range watchers {
		for w.state == live && w.through < revision {
			s.advanced.Wait()
		}
	}
}

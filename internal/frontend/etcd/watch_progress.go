package etcd

import (
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

// progressRetry is the pause before a backend whose report fell short is asked again.
const progressRetry = 20 * time.Millisecond

// answerProgress gives one answer to all the requests that came while it was busy.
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

// reportProgress names one revision, this or a later one, for all watchers.
//
// The client resumes every watcher from it. So none may be short of it, which
// would lose events, or past it, which would repeat them. Watchers move on their
// own, and under load are never level by chance. First they all catch up, holding
// nobody back; then, for a moment, the foremost wait for the rest.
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
		s.send(revision, &etcdserverpb.WatchResponse{WatchId: noWatcher})
	}
	s.ceiling = 0
	s.lifted.Broadcast()
}

// awaitWatchers returns once those that are live now have reached a revision or
// finished, as they all do when the stream ends.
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
